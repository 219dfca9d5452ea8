"""The status page, the metrics and the health check. docs/monitoring.md describes them."""
