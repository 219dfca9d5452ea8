"""Job 2: run the parallel loops of a time-stepping program, learning a technique for each."""
