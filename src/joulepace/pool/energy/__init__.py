"""Measures the energy of a pool's loops, and finds the frequencies at which they use the least."""
