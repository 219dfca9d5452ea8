"""Prepares boards: deploys the agent, edits boot settings and follows the serial console."""
