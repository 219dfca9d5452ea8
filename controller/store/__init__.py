"""The controller's SQLite state file. All SQL lives in this package."""
