"""The hardware abstraction layer: real and mock boards behind one interface, `board.Board`."""
