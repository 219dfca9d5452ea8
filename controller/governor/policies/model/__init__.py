"""Holds the `model` policy, which docs/policies.md explains.

`curves` fits CPU time, latency and power, and `demand` predicts the request rate. `estimate` joins
the two into predictions for each frequency, from which `policy` chooses.
"""
