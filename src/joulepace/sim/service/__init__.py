"""A web service on a cluster of boards in simulated time, for comparing policies."""
