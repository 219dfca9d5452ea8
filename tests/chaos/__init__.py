"""Runs real processes under random faults, and checks invariants from outside.

`plan` draws the faults from a seed, `rack` builds the hosts, `faults` injects one fault, and `run`
plays the plan while `invariants` judge what it observes. See docs/failures.md.
"""
