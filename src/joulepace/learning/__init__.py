"""Has the learning methods that policies and pools share. Nothing here does I/O."""
