"""Holds the page's files, so that they are installed with the code."""
