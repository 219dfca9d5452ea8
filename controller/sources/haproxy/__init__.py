"""Uses HAProxy as a latency source, and parks its servers."""
