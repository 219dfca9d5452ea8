"""Finds out, at a bounded cost, when workers do not give what a serial call would."""
