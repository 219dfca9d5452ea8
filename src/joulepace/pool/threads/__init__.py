"""The threads of `Pool.threads`, and the ways in which they enter a body."""
