"""Decides how to hold a service at its latency target on the least energy.

`cycle` turns samples of `traffic` into intervals and asks one of the `policies` for a frequency.
`parking` decides which nodes must be on. Nothing here does I/O or reads a clock, so the controller
and the simulator run the same objects.
"""
