"""HAProxy as a latency source."""
