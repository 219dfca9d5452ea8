"""Simulates a web service on a cluster of boards, in order to compare policies.

A `scenario` makes a `plant`, whose requests run in the compiled `_engine`. One of the `drivers`
sets its frequencies, and `simulation` scores the run.
"""
