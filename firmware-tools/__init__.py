"""Tools that prepare a board: deployment, boot configuration and the serial console."""
