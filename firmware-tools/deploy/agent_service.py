"""How the agent is run on a host: by systemd, or under a prefix as a plain process."""

from joulepace.firmware_tools.deploy import access
from joulepace.firmware_tools.deploy import paths as layout
from joulepace.firmware_tools.deploy.paths import ACCESS_UNIT, AGENT_UNIT, Layout
from joulepace.firmware_tools.deploy.remote import LOG_LINES
from joulepace.firmware_tools.deploy.steps import Step, run

STOP = "stop the agent, which restores the frequencies"
START = "start the agent"


def _ask(*words: str) -> Step:
    return Step("", "succeeds", {"words": words})


class Systemd:
    owner: str | None = layout.USER
    is_running = _ask("systemctl", "is-active", "--quiet", AGENT_UNIT)
    starts_at_boot = _ask("systemctl", "is-enabled", "--quiet", AGENT_UNIT)
    log = run("", "journalctl", "-q", "-o", "cat", "-n", str(LOG_LINES), "-t", "joulepace-agent")
    prepare: tuple[Step, ...] = (
        run("make the agent's users", "systemd-sysusers", layout.SYSUSERS),
        # These may fail in a container, or on a file that a driver guards. The agent will say so.
        Step(
            "let the agent at cpufreq and the sensors",
            "succeeds",
            {"words": [*access.TMPFILES_COMMAND, layout.TMPFILES]},
        ),
        _ask("udevadm", "control", "--reload"),
        _ask("udevadm", "trigger", "--settle", "--subsystem-match=i2c-dev"),
    )
    stop = run(STOP, "systemctl", "stop", AGENT_UNIT)
    start: tuple[Step, ...] = (
        run("", "systemctl", "daemon-reload"),
        run(f"{START}, now and at every boot", "systemctl", "enable", "--now", AGENT_UNIT),
    )
    retire: tuple[Step, ...] = (
        _ask("systemctl", "disable", AGENT_UNIT),
        _ask("systemctl", "stop", f"{ACCESS_UNIT}.path", f"{ACCESS_UNIT}.service"),
        Step(
            "give cpufreq and the sensors back to root",
            "succeeds",
            {"words": [*access.TMPFILES_COMMAND, "-"], "text": access.tmpfiles(granted=False)},
        ),
    )
    forget: tuple[Step, ...] = (
        run("", "systemctl", "daemon-reload"),
        _ask("systemctl", "reset-failed", AGENT_UNIT),
        _ask("udevadm", "control", "--reload"),
    )


class PlainProcess:
    owner: str | None = None
    prepare = retire = forget = tuple[Step, ...]()

    def __init__(self, place: Layout) -> None:
        record, log = (place.at(f"{layout.HOME}/{name}") for name in ("process.json", "agent.log"))
        command = {"commands": place.at(layout.LAUNCH), "record": record, "log": log}
        self.is_running = self.starts_at_boot = Step("", "is_launched", {"record": record})
        self.log = Step("", "tail", {"path": log})
        self.stop = Step(STOP, "halt", {"record": record})
        self.start = (Step(f"{START}, until the next reboot", "launch", dict(command)),)


def service_of(place: Layout) -> Systemd | PlainProcess:
    return Systemd() if place.is_system else PlainProcess(place)
