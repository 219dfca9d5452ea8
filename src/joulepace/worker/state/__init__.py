"""Gives a worker the caller's settings and variables, and notices what a body does to them."""
