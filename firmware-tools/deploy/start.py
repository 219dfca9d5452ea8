"""Starts the command line on a host, where this file lies beside the package as `__main__.py`."""

from importlib import import_module

# The other commands need packages and compiled modules that a host is not given.
COMMANDS = ("agent", "doctor", "measure", "restore", "firmware")


if __name__ == "__main__":
    command_line = import_module("joulepace.cli.main")
    vars(command_line)["COMMANDS"] = COMMANDS
    command_line.main()
