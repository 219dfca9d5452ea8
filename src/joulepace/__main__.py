"""`python -m joulepace`."""

from joulepace.cli.main import main

main()
