"""Runs `joulepace` with the waits of switching cut from minutes to seconds."""

import functools

from joulepace.cli.main import main
from joulepace.controller import daemon
from joulepace.controller.power.switches import PowerSwitches
from joulepace.controller.power.timings import Timings

if __name__ == "__main__":
    # The waits whose end means a failure stay long, since a busy machine could outlast short ones.
    timings = Timings(poll_s=0.2, request_timeout_s=30.0, settle_s=0.4, min_off_s=0.2)
    daemon.PowerSwitches = functools.partial(PowerSwitches, timings)
    main()
