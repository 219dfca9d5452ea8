"""Tools that prepare a board: the place for deployment and boot configuration."""
