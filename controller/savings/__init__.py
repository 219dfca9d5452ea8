"""Works out what a service's policy has saved, from its intervals. It does no I/O.

`calculation.calculate_saving` is its one entry. `selection` picks the intervals that may be
compared, and `regression` compares them at equal load.
"""
