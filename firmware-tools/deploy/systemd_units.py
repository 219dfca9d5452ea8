"""The systemd units of the agent and of the controller."""

import re
from collections.abc import Iterable, Sequence

from joulepace.firmware_tools.deploy import access
from joulepace.firmware_tools.deploy import paths as layout
from joulepace.firmware_tools.deploy.paths import Layout

# ProtectClock and PrivateDevices are left out, since either would shut out serial meters.
# ZeroMQ lists network interfaces through AF_NETLINK.
_SANDBOX = """\
NoNewPrivileges=yes
ProtectSystem=strict
PrivateTmp=yes
ProtectKernelTunables=yes
ProtectKernelModules=yes
ProtectKernelLogs=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectProc=invisible
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
UMask=0077"""

_SERVICE = """\
[Unit]
Description=joulepace {part}
{needs}
StartLimitIntervalSec=0

[Service]
{service}
Restart=always
RestartSec=3
KillMode=mixed
SyslogIdentifier=joulepace-{part}
{sandbox}

[Install]
WantedBy=multi-user.target
"""

# To start workers as another user, pin them to cores, and end them.
_WORKER_CAPABILITIES = "CAP_SETUID CAP_SETGID CAP_SYS_NICE CAP_KILL"


def _word(text: str) -> str:
    """As systemd reads it back unchanged (systemd.syntax(7), and Specifiers in systemd.unit(5))."""
    if re.fullmatch(r"[\w@+=:,./-]+", text, re.ASCII):
        return text
    text = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    # A line break would start a setting of its own.
    return '"' + re.sub(r"[\0-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", text) + '"'


def command_line(words: Sequence[str]) -> str:
    # Variables are expanded in the arguments only, and not in the program's path.
    return " ".join([_word(words[0]), *(_word(each.replace("$", "$$")) for each in words[1:])])


def _grant(place: Layout) -> str:
    return command_line([*access.TMPFILES_COMMAND, place.at(layout.TMPFILES)])


def agent_unit(place: Layout) -> str:
    capabilities = _WORKER_CAPABILITIES if place.host.workers else ""
    writable = ["/sys/devices", *([place.host.root] if place.host.root else [])]
    restore = command_line(place.restore)
    service = f"""\
User={layout.USER}
SupplementaryGroups={" ".join(access.groups(place.host))}
CapabilityBoundingSet={capabilities}
AmbientCapabilities={capabilities}
StateDirectory={layout.STATE_NAME}
StateDirectoryMode=0700
ReadWritePaths={" ".join(map(_word, writable))}
ProtectHome=yes
ExecStartPre=-+{_grant(place)}
ExecStart={command_line(place.agent)}
# These run however the agent has ended. A governor that comes back has new tuning files, which
# belong to root: the first restore brings it back, and the second its tuning.
ExecStopPost=-{restore}
ExecStopPost=-+{_grant(place)}
ExecStopPost={restore}
# A worker that runs out of memory must not take the agent with it.
OOMPolicy=continue"""
    needs = f"Wants={layout.ACCESS_UNIT}.path\nAfter=network.target {layout.ACCESS_UNIT}.path"
    return _SERVICE.format(part="agent", needs=needs, service=service, sandbox=_SANDBOX)


def access_path_unit(governor_files: Iterable[str]) -> str:
    watched = "".join(f"PathChanged={each}\n" for each in governor_files)
    return f"""\
# The kernel makes a governor's tuning files anew when it returns, and tells udev nothing.
[Unit]
Description=Watch for a change of CPU governor
StopWhenUnneeded=yes

[Path]
{watched}"""


def access_service_unit(place: Layout) -> str:
    return f"""\
[Unit]
Description=Let the joulepace agent restore a governor's tuning
StartLimitIntervalSec=0

[Service]
Type=oneshot
# Changes are not seen while this runs, so it waits for the other clusters to follow.
ExecStartPre=/bin/sleep 0.5
ExecStart={_grant(place)}
"""


def controller_unit(
    words: Sequence[str], user: str, groups: Sequence[str], writable: Sequence[str]
) -> str:
    service = f"""\
User={user}
SupplementaryGroups={" ".join(groups)}
CapabilityBoundingSet=
ReadWritePaths={" ".join(map(_word, writable))}
ProtectHome=read-only
PrivateDevices=yes
ProtectClock=yes
ExecStart={command_line(words)}
ExecReload=/bin/sh -c 'kill -HUP "$$MAINPID"'
# A mistake in the configuration is not mended by trying again.
RestartPreventExitStatus=2"""
    needs = "Wants=network-online.target\nAfter=network-online.target"
    return _SERVICE.format(part="controller", needs=needs, service=service, sandbox=_SANDBOX)
