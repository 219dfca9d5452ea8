"""Carries out calls of loops, and single tasks, on the workers of a back end."""
