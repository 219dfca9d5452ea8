"""The chunk protocol: the messages between a pool and its workers, and the packets they go in."""
