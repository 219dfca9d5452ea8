"""Parallel loops on a cluster in simulated time, for comparing schedules."""
