"""Hardware behind one small interface: see `board.Board`. Imports nothing else of ours."""
