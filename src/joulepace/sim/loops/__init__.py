"""Runs parallel loops on a cluster in simulated time, to compare schedules and objectives."""
