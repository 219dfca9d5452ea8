"""Q-tables, exploration and transfer, for both jobs. Nothing here does I/O."""
