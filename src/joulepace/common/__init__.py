"""Helpers that every part may use: errors, the schema checker, files, locks and signals."""
