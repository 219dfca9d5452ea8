"""The loops of `Pool.mpi(comm=...)`, which every rank calls together with its own data."""
