"""The transports of the chunk protocol: shared memory, TCP and MPI."""
