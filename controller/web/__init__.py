"""Serves the status page, the metrics and the health check of docs/monitoring.md.

This package sees the controller only through the snapshots of `snapshot.py` and the state file.
"""
