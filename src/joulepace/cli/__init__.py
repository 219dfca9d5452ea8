"""The command line: a thin module for each command, which `main` imports only when it is used."""
