"""From the facts of a host to the steps that it still lacks. It does no I/O."""

import json
import shlex
from dataclasses import dataclass

from joulepace.firmware_tools.deploy import access
from joulepace.firmware_tools.deploy import paths as layout
from joulepace.firmware_tools.deploy import systemd_units as units
from joulepace.firmware_tools.deploy.agent_service import service_of
from joulepace.firmware_tools.deploy.code_plan import CodePlan
from joulepace.firmware_tools.deploy.paths import Layout
from joulepace.firmware_tools.deploy.payload import CodeBundle
from joulepace.firmware_tools.deploy.ssh import HostError
from joulepace.firmware_tools.deploy.steps import Facts, Step, remove

FORMAT = 1
# A file without this is somebody else's, and is neither replaced nor removed.
HEADER = "# Written by `joulepace deploy`, which will write it again.\n"

_AGENT_UNIT = f"{layout.UNITS}/{layout.AGENT_UNIT}"
_ACCESS_UNIT = f"{layout.UNITS}/{layout.ACCESS_UNIT}"
_FIRST_GOVERNOR_FILE = "/sys/devices/system/cpu/cpufreq/policy0/scaling_governor"
FILES = (
    layout.SYSUSERS,
    layout.TMPFILES,
    layout.UDEV_RULES,
    _AGENT_UNIT,
    f"{_ACCESS_UNIT}.path",
    f"{_ACCESS_UNIT}.service",
    layout.BOARD_FILE,
    layout.LAUNCH,
    layout.COMMAND,
)


@dataclass(frozen=True)
class Plan:
    """In the order in which they are taken, but for the last two."""

    # These leave a running agent as it is.
    stage: tuple[Step, ...] = ()
    configure: tuple[Step, ...] = ()
    key: tuple[Step, ...] = ()
    stop: tuple[Step, ...] = ()
    swap: tuple[Step, ...] = ()
    start: tuple[Step, ...] = ()
    finish: tuple[Step, ...] = ()
    # These undo `configure` and `swap`.
    unconfigure: tuple[Step, ...] = ()
    unswap: tuple[Step, ...] = ()

    @property
    def changes(self) -> list[str]:
        steps = self.stage + self.configure + self.key + self.stop + self.swap + self.start
        return [step.what for step in steps + self.finish if step.what]


def wanted_files(place: Layout, facts: Facts, board_text: str | None) -> dict[str, str]:
    texts = {
        layout.SYSUSERS: access.sysusers(place.host),
        layout.TMPFILES: access.tmpfiles(),
        layout.UDEV_RULES: access.udev_rules(place.host),
        _AGENT_UNIT: units.agent_unit(place),
        f"{_ACCESS_UNIT}.path": units.access_path_unit(
            facts.governor_files or [_FIRST_GOVERNOR_FILE]
        ),
        f"{_ACCESS_UNIT}.service": units.access_service_unit(place),
        layout.BOARD_FILE: board_text,
        layout.LAUNCH: None if place.is_system else json.dumps([place.agent, place.restore]),
    }
    files = {place.at(path): HEADER + text for path, text in texts.items() if text}
    command = place.at(layout.COMMAND)
    # The user may have put a joulepace of their own there, and the agent does not need ours.
    if HEADER in facts.files.get(command, HEADER):
        files[command] = f'#!/bin/sh\n{HEADER}exec {shlex.join(place.joulepace())} "$@"\n'
    return files


def plan_install(
    place: Layout, payload: CodeBundle, facts: Facts, board_text: str | None, trusted: str | None
) -> Plan:
    """`trusted` is the controller's public key if the host is to make a key, and else None."""
    _check_host(place, facts)
    service, code = service_of(place), CodePlan(place, payload, facts)
    ours, wanted = _our_files(facts), wanted_files(place, facts, board_text)
    if strangers := sorted(wanted.keys() & facts.files.keys() - ours.keys()):
        raise HostError(f"{strangers[0]} was not written by deploy; move it out of the way")
    receipt = place.at(layout.RECEIPT)
    receipt_text = json.dumps({"format": FORMAT, "version": payload.version}) + "\n"
    stage = (*code.packages(), *code.staging())
    if not (stage or trusted) and ours == wanted and facts.files.get(receipt) == receipt_text:
        return Plan(start=() if facts.is_running and facts.starts_at_boot else service.start)
    new, current, old = map(place.at, (layout.NEXT_CODE, layout.CODE, layout.PREVIOUS_CODE))
    key = {
        "code": current if code.is_current else new,
        "folder": place.at(layout.KEYS),
        "name": place.host.name,
        "controller": trusted,
        "owner": service.owner,
    }
    swap = Step("", "swap", {"new": new, "current": current, "old": old})
    unswap = Step("", "swap", {"new": old, "current": current, "old": new})
    return Plan(
        stage=stage,
        configure=(remove("", receipt), *_rewrite(ours, wanted), *service.prepare),
        key=(Step("make a key, and authorise it", "make_key", dict(key)),) if trusted else (),
        stop=(service.stop,) if _may_run(place, facts) else (),
        swap=() if code.is_current else (swap,),
        start=service.start,
        finish=(remove("", old, new), _write("", receipt, receipt_text)),
        unconfigure=tuple(_rewrite(wanted, ours)),
        unswap=() if code.is_current else (unswap,),
    )


def plan_uninstall(place: Layout, facts: Facts) -> Plan:
    _check_host(place, facts)
    service, ours = service_of(place), _our_files(facts)
    if not (ours or facts.code or facts.key):
        return Plan()
    lease = place.at(f"{layout.STATE}/lease.json")
    unrestored = (
        f"the original frequency settings are still in {lease}, so nothing was removed; "
        f"run `{shlex.join(place.restore)}` there to see why"
    )
    prefix = place.host.prefix
    folders = [place.at(each) for each in (layout.KEYS, layout.STATE, layout.HOME)]
    return Plan(
        stop=(service.stop,) if _may_run(place, facts) else (),
        finish=(
            Step("", "forbid", {"path": lease, "problem": unrestored}),
            *service.retire,
            *(remove(f"remove {path}", path, empty_up_to=prefix) for path in ours),
            # A controller on the same machine may share their parents.
            *(
                remove(f"remove {path}", path, empty_up_to=prefix or path.split("/joulepace")[0])
                for path in folders
            ),
            *service.forget,
        ),
    )


def _check_host(place: Layout, facts: Facts) -> None:
    if place.is_system and not facts.has_systemd:
        raise HostError("it does not run systemd; give it a `prefix`, or start the agent by hand")
    receipt = place.at(layout.RECEIPT)
    try:
        is_newer = receipt in facts.files and json.loads(facts.files[receipt])["format"] > FORMAT
    except (KeyError, TypeError, ValueError, RecursionError):
        raise HostError(f"{receipt} is damaged; delete it, and deploy again") from None
    if is_newer:
        raise HostError(f"a newer joulepace has deployed to it, says {receipt}; upgrade this one")


def _our_files(facts: Facts) -> dict[str, str]:
    return {path: text for path, text in facts.files.items() if HEADER in text}


def _may_run(place: Layout, facts: Facts) -> bool:
    """An agent that keeps failing does not count as running, and has to be stopped all the same."""
    return place.at(_AGENT_UNIT) in _our_files(facts)


def _write(what: str, path: str, text: str) -> Step:
    mode = 0o755 if text.startswith("#!") else 0o644
    return Step(what, "write", {"path": path, "text": text, "mode": mode})


def _rewrite(old: dict[str, str], new: dict[str, str]) -> list[Step]:
    return [
        *(
            _write(f"write {path}", path, text)
            for path, text in new.items()
            if old.get(path) != text
        ),
        *(remove(f"remove {path}", path) for path in old if path not in new),
    ]
