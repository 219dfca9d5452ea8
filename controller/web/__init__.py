"""The status page, the metrics and the health check. docs/monitoring.md describes them.

This package sees the controller only through the snapshots of `snapshot.py` and the state file.
"""
