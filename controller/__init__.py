"""The controller is the central process, which governs services and lends workers to programs.

`daemon.py` builds the parts and runs the main loop, so start reading there. The subpackages lie
below these modules: `governor` decides, `sources` measures latency, `store` keeps the state file
and `web` serves the status page.
"""
