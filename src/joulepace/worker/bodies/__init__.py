"""Calls the bodies of loops, and wraps those of reductions, maps and tasks."""
