"""A selector chooses the technique for each call of one loop. No selector does I/O."""

# These are the names of the schedules that learn which technique to use.
SELECTORS = ("auto", "q-learning", "sarsa")
