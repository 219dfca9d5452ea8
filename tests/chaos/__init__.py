"""Real processes under random faults, watched from outside. See docs/failures.md."""
