"""The agent runs on each board: it samples power, sets frequencies and supervises workers."""
