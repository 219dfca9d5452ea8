"""Drivers for power sensors. Each has a `find(root, spec)` and a line in `discovery.DRIVERS`."""
