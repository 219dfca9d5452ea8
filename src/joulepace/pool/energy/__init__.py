"""What loops cost in energy, and the frequencies at which they cost least."""
