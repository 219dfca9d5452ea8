"""The encodings in which arguments and results travel between a pool and its workers."""
