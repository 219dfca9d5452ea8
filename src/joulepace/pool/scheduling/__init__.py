"""Decides which technique runs a call, and which worker gets which chunk. It does no I/O."""
