"""What runs on each board: the daemon, its sampler and lease, and loop workers."""
