"""Has things to try joulepace on: simulated services and loops, and a live testbed."""
