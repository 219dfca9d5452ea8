"""This package uses HAProxy as a latency source, and parks its servers."""
