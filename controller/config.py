"""The controller's configuration file."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from joulepace.common.address import address_rule, host_port
from joulepace.common.files import TOML_FORMAT, FilePath, TomlFormat, load_toml
from joulepace.common.schema import FieldError, Name, OneOf, Rule, Share, between, whole
from joulepace.controller.governor.interval import LoadSignal
from joulepace.controller.governor.parking import ParkingSettings
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget, Statistic
from joulepace.controller.sources.haproxy.source import HaproxySettings
from joulepace.controller.sources.nginx import NginxSettings
from joulepace.controller.sources.prometheus import PrometheusSettings
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

RELOADABLE = ("target_ms", "failure_budget", "policy", "guard", "load", "freqs_mhz", "learning")

Mhz = Annotated[
    float, Rule("a frequency in MHz, from 50 to 10000", lambda value: 50 <= value <= 10_000)
]
TargetMs = Annotated[float, between(1, 600_000)]
IntervalS = Annotated[float, between(0.05, 86_400)]
HostName = Annotated[
    str,
    Rule(
        'a host name without a port, such as "pace.example.org"',
        re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}").fullmatch,
    ),
]
PolicyName = Annotated[str, OneOf(tuple(POLICIES))]


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    name: Name
    target_ms: TargetMs
    statistic: Statistic = "mean"
    failure_budget: Share = LatencyTarget.failure_budget
    policy: PolicyName = "model"
    guard: bool = False
    interval_s: IntervalS = 20.0
    load: LoadSignal | None = None
    nodes: Annotated[tuple[Name, ...], Rule('a list of agent names, such as ["xu4-1"]', len)]
    freqs_mhz: (
        Annotated[
            tuple[Mhz, ...],
            Rule("a list of 1 to 64 frequencies in MHz", lambda freqs: 0 < len(freqs) <= 64),
        ]
        | None
    ) = None
    learning: LearningSettings = field(default_factory=LearningSettings)
    haproxy: HaproxySettings | None = None
    nginx: NginxSettings | None = None
    prometheus: PrometheusSettings | None = None
    parking: ParkingSettings | None = None

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.haproxy, self.nginx, self.prometheus)) != 1:
            raise FieldError(
                "it needs exactly one source: [service.haproxy], [service.nginx] "
                "or [service.prometheus]"
            )
        if self.prometheus and self.load == "connections":
            raise FieldError('Prometheus gives a request rate, so it must be "requests"', "load")
        if self.parking and self.parking.enabled and not (self.haproxy and self.policy == "model"):
            raise FieldError('it needs [service.haproxy] and the policy "model"', "parking")
        if self.parking and (strangers := set(self.parking.servers) - set(self.nodes)):
            problem = f"not one of this service's nodes, which are {', '.join(self.nodes)}"
            raise FieldError(problem, "parking", "servers", min(strangers))
        if self.statistic != "mean" and self.haproxy and not self.haproxy.log:
            raise FieldError(
                f"{self.statistic} needs the time of every request; "
                'set `log` in [service.haproxy], or use "mean"',
                "statistic",
            )
        if self.learning.s_min > self.learning.s_dst:
            problem = f"it must be from 1 to s_dst, which is {self.learning.s_dst}"
            raise FieldError(problem, "learning", "s_min")

    @property
    def signal(self) -> LoadSignal:
        return self.load or ("requests" if self.prometheus else "connections")

    @property
    def objective(self) -> LatencyTarget:
        return LatencyTarget(self.target_ms, self.statistic, self.failure_budget)


@dataclass(frozen=True)
class Config:
    format: TomlFormat = TOML_FORMAT
    listen: Annotated[str, address_rule("tcp", 5570)] = "tcp://127.0.0.1:5570"
    state: FilePath = "state.db"
    keys: FilePath | None = None
    http: Annotated[str, address_rule("http", 9570)] | None = None
    http_hosts: tuple[HostName, ...] = ()
    # For each service. At the default interval, that is almost five weeks.
    history_intervals: Annotated[int, whole(100, 2_000_000)] = 150_000
    timeouts: Timeouts = DEFAULT_TIMEOUTS
    service: tuple[ServiceConfig, ...] = ()

    def __post_init__(self) -> None:
        if self.http_hosts and not self.http:
            raise FieldError('it needs `http`, such as http = "127.0.0.1:9570"', "http_hosts")
        if self.http and host_port(self.http, "http") == host_port(self.listen, "tcp"):
            raise FieldError("`listen` has this address; give the page another port", "http")
        services = self.service
        _once(((each, each.name) for each in services), "name", "give each service its own name")
        _once(
            ((each, node) for each in services for node in each.nodes),
            "nodes",
            "a node has one frequency, so list it once, under one service",
        )
        _once(
            (
                (each, f"{each.haproxy.backend} on {host_port(each.haproxy.log, 'udp')}")
                for each in services
                if each.haproxy and each.haproxy.log
            ),
            "haproxy.backend",
            "log lines are told apart by backend, so give each its own backend or log port",
        )


def _once(values: Iterable[tuple[ServiceConfig, str]], key: str, remedy: str) -> None:
    seen = set()
    for service, value in values:
        if value in seen:
            raise FieldError(f"{value} appears twice; {remedy}", f"service[{service.name}]", key)
        seen.add(value)


def needs_restart(old: Config, new: Config) -> list[str]:
    """The keys that differ and that a reload cannot change."""
    differing = (key for key, value in vars(old).items() if value != vars(new)[key])
    keys = [key for key in differing if key not in ("service", "history_intervals")]
    if [each.name for each in old.service] != [each.name for each in new.service]:
        return [*keys, "the list of services"]
    for before, after in zip(old.service, new.service, strict=True):
        changed = (key for key, value in vars(before).items() if value != vars(after)[key])
        keys += [f"service[{before.name}].{key}" for key in changed if key not in RELOADABLE]
    return keys


def load_config(path: Path) -> Config:
    """Read and check the file. Its relative paths start at its own folder."""
    config = load_toml(path, Config)

    def anchored(text: str) -> str:
        return str(path.absolute().parent / text)

    def resolved(service: ServiceConfig) -> ServiceConfig:
        service = dataclasses.replace(service, load=service.signal)
        if not service.haproxy or host_port(service.haproxy.socket, "tcp"):
            return service
        haproxy = dataclasses.replace(service.haproxy, socket=anchored(service.haproxy.socket))
        return dataclasses.replace(service, haproxy=haproxy)

    return dataclasses.replace(
        config,
        state=anchored(config.state),
        keys=config.keys and anchored(config.keys),
        service=tuple(resolved(each) for each in config.service),
    )
