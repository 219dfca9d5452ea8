"""The process that computes chunks, and the protocol by which a pool talks to it."""
