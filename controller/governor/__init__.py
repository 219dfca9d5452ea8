"""Job 1: hold a service at its latency target on the least energy."""
