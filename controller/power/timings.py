"""The waits of switching, in one place so that a test can shorten them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    """These are the times that docs/switches.md gives."""

    # A plug is read this often, and must answer each request within the timeout.
    poll_s: float = 1.0
    request_timeout_s: float = 3.0
    # An older reading is missing, and a plug that has been silent for longer is reported.
    stale_s: float = 5.0
    # A plug that refuses is asked again only after this, lest it lock us out for guessing.
    refused_retry_s: float = 10.0
    # A power command that runs for longer is killed, and has failed.
    command_timeout_s: float = 300.0
    # After its power_off command, a board's agent must leave within this time.
    leave_s: float = 120.0
    # A board has halted once its agent has left and its watts have been low for this long,
    settle_s: float = 5.0
    # or after this long whatever its watts. systemd gives a service that hangs 90 s to stop.
    halt_grace_s: float = 120.0
    # A board is left without power for at least this long, so that its supply runs down.
    min_off_s: float = 5.0
    # The plug's own timer runs for this long, and is renewed after a quarter of it.
    flip_back_s: float = 120.0
    # A board whose agent has not joined this long after a wake is overdue.
    boot_s: float = 180.0
    # Until then the magic packet is repeated, since a network card that is not ready misses it.
    packet_repeat_s: float = 5.0
