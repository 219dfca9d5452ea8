"""Selectors: which technique runs a loop next. Each loop has its own. No I/O."""

SELECTORS = ("auto", "q-learning", "sarsa")
