"""The library that runs the parallel loops of a program, and learns a technique for each."""
