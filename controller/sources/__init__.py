"""Each latency source samples a service's load and latency from a proxy or a monitor.

To add one, subclass `Source` and `SourceSettings` of `base.py` in a new module, and give it a line
in `SourceTables` of `registry.py`.
"""
