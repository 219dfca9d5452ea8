"""Decides what each worker must be sent for a call, so that nothing is sent twice."""
