"""Deploys to many hosts at once, and confirms that each agent joins the controller."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from joulepace.common.errors import JoulepaceError
from joulepace.common.files import MAX_SETTINGS_BYTES, read_text
from joulepace.common.schema import as_text, parse
from joulepace.firmware_tools.deploy import paths
from joulepace.firmware_tools.deploy.actions import Action
from joulepace.firmware_tools.deploy.agent_service import service_for
from joulepace.firmware_tools.deploy.code_bundle import CodeBundle
from joulepace.firmware_tools.deploy.code_plan import ALL_REQUIREMENTS
from joulepace.firmware_tools.deploy.facts import HostFacts
from joulepace.firmware_tools.deploy.host_keys import needs_key
from joulepace.firmware_tools.deploy.inventory import Host, Inventory
from joulepace.firmware_tools.deploy.paths import HostLayout
from joulepace.firmware_tools.deploy.plan import (
    MANAGED_FILES,
    HostPlan,
    plan_install,
    plan_uninstall,
)
from joulepace.firmware_tools.deploy.ssh import HostError, SshConnection
from joulepace.wire import keys
from joulepace.wire.client import ask_status
from joulepace.wire.status import NodeStatus
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

log = logging.getLogger(__name__)

STATUS_POLL_S = 0.2
# A controller reads its keys once a second, and an agent that comes too early waits much longer.
KEY_RELOAD_WAIT_S = 1.3
# By this time, the controller has noticed that a stopped agent is offline.
OFFLINE_WAIT_S = DEFAULT_TIMEOUTS.silence_s + 3


@dataclass(frozen=True)
class RolloutSettings:
    """Holds what one run of deploy does to every host."""

    inventory: Inventory
    identity: keys.Identity
    bundle: CodeBundle
    # Where this machine reaches the controller. With None, no agent is confirmed to have joined.
    endpoint: str | None
    wait_s: float
    dry_run: bool
    uninstall: bool
    new_key: bool
    sudo_password: str = field(repr=False)


@dataclass
class HostResult:
    """Says what became of one host. Its fields are the keys of `deploy --json`."""

    name: str
    result: Literal["unchanged", "changed", "planned", "failed"] = "failed"
    # The changes that were begun, or in a dry run those that would be.
    changes: list[str] = field(default_factory=list)
    # This is None if the controller was not asked.
    joined: bool | None = None
    error: str | None = None
    # The problems that the agent itself reports.
    problems: tuple[str, ...] = ()


def roll_out(settings: RolloutSettings, hosts: Sequence[Host], parallel: int) -> list[HostResult]:
    """Deploy to `parallel` hosts at a time. A host that fails does not stop the others."""
    rollouts = [_HostRollout(settings, host) for host in hosts]
    with ThreadPoolExecutor(parallel) as executor:
        try:
            return list(executor.map(_HostRollout.run, rollouts))
        finally:
            for rollout in rollouts:
                rollout.cancel()


class _HostRollout:
    """Deploys to one host. It runs in a thread of its own, and another may call `cancel`."""

    def __init__(self, settings: RolloutSettings, host: Host) -> None:
        self._settings = settings
        self._host = host
        self._layout = HostLayout(host, settings.inventory.controller)
        self._service = service_for(self._layout)
        self._keys = Path(settings.inventory.keys)
        self._result = HostResult(host.name)
        self._cancelled = threading.Event()
        self._connection: SshConnection | None = None

    def cancel(self) -> None:
        """Make `run` end soon."""
        self._cancelled.set()
        if self._connection:
            self._connection.abort()

    def run(self) -> HostResult:
        """Log in and deploy. A failure is returned in the result, and not raised."""
        result = self._result
        try:
            self._connection = SshConnection(self._host, self._settings.inventory.ssh_config)
            with contextlib.closing(self._connection):
                # `cancel` may have come before there was a connection to abort.
                self._sleep(0)
                self._connection.log_in(self._settings.sudo_password)
                self._deploy()
        except (JoulepaceError, OSError, ValueError) as error:
            result.error = "\n".join(map(as_text, str(error).splitlines()))
            log.error("%s: failed", result.name)
            return result
        if not result.changes:
            result.result = "unchanged"
        elif self._settings.dry_run:
            result.result = "planned"
        else:
            result.result = "changed"
        return result

    def _deploy(self) -> None:
        settings = self._settings
        if not settings.dry_run:
            self._call(Action("", "lock", {"folder": self._host.prefix or "/opt"}))
        facts = self._gather_facts()
        if settings.uninstall:
            self._uninstall(facts)
            return
        makes_key = needs_key(
            self._host.name,
            facts.key,
            settings.identity,
            keys.authorised_peers(self._keys),
            is_revoked=keys.is_revoked(self._keys, self._host.name),
            is_requested=settings.new_key,
        )
        board_file = self._host.board_file
        board_text = read_text(board_file, MAX_SETTINGS_BYTES) if board_file else None
        controller_key = settings.identity.public if makes_key else None
        plan = plan_install(self._layout, settings.bundle, facts, board_text, controller_key)
        if settings.dry_run:
            self._result.changes = plan.changes
        else:
            self._install(plan, can_roll_back=facts.is_running and not makes_key)

    def _gather_facts(self) -> HostFacts:
        resolve = self._layout.resolve
        arguments = {
            "requirements": ALL_REQUIREMENTS,
            "files": [resolve(path) for path in (*MANAGED_FILES, paths.RECEIPT)],
            "code": resolve(paths.CODE),
            "key": resolve(f"{paths.KEYS}/{keys.KEY_FILE}"),
        }
        found = self._call(Action("", "gather_facts", arguments))
        found["is_running"] = found["starts_at_boot"] = False
        if found["has_systemd"] or not self._layout.is_system:
            found["is_running"] = self._call(self._service.is_running)
            found["starts_at_boot"] = self._call(self._service.starts_at_boot)
        return parse(HostFacts, found)

    def _install(self, plan: HostPlan, can_roll_back: bool) -> None:
        has_controller = self._settings.endpoint is not None
        self._apply(plan.stage)
        undo = plan.undo_configure
        try:
            self._apply(plan.configure)
            for public_key in self._apply(plan.key):
                keys.authorise(self._keys, self._host.name, public_key)
                self._sleep(KEY_RELOAD_WAIT_S if has_controller else 0)
            self._apply(plan.stop)
            is_name_taken = False
            if has_controller and plan.start:
                # Otherwise the old agent's last report could pass for the new one's first.
                is_name_taken = self._wait_for_node(online=False, timeout_s=OFFLINE_WAIT_S) is None
            self._apply(plan.swap)
            undo += plan.undo_swap
            self._apply(plan.start)
            if is_name_taken:
                raise HostError("the controller hears another agent of this name; stop that one")
            if has_controller:
                self._confirm_joined()
        except HostError as error:
            if can_roll_back and plan.configure:
                raise HostError(f"{error}\n{self._roll_back(undo)}") from None
            raise
        self._apply(plan.finish)

    def _roll_back(self, undo: Iterable[Action]) -> str:
        """Start the old agent again, and return a sentence that says how that went."""
        try:
            for action in (self._service.stop, *undo, *self._service.start):
                self._call(action)
        except HostError:
            return "The agent that ran before could not be put back; deploy again."
        return "The agent that ran before was put back."

    def _uninstall(self, facts: HostFacts) -> None:
        plan = plan_uninstall(self._layout, facts)
        is_authorised = False
        if facts.key:
            peer = keys.Peer(self._host.name, "agent", facts.key.public)
            is_authorised = peer in keys.authorised_peers(self._keys)
        if self._settings.dry_run:
            self._result.changes = plan.changes
        else:
            self._apply(plan.stop + plan.finish)
        if is_authorised:
            self._result.changes.append("withdraw its key at the controller")
            if not self._settings.dry_run:
                keys.withdraw(self._keys, self._host.name)

    def _confirm_joined(self) -> None:
        wait_s = self._settings.wait_s
        node = self._wait_for_node(online=True, timeout_s=wait_s)
        self._result.joined = node is not None
        if node is None:
            raise HostError(
                f"the agent did not join {self._layout.controller} in {wait_s:g} s; "
                f"check that the host can reach that address. Its log ends:\n"
                f"{self._call(self._service.read_log)}"
            )
        self._result.problems = node.problems

    def _wait_for_node(self, online: bool, timeout_s: float) -> NodeStatus | None:
        """Return the node's status once it is offline, or once it is online and has reported."""
        assert self._settings.endpoint
        deadline_s = time.monotonic() + timeout_s
        unknown = NodeStatus(self._host.name, online=False)
        while time.monotonic() < deadline_s:
            with contextlib.suppress(JoulepaceError):
                nodes = ask_status(self._settings.endpoint, self._settings.identity).nodes
                node = next((node for node in nodes if node.name == unknown.name), unknown)
                has_reported = node.gap_s is not None
                if node.online == online and (has_reported or not online):
                    return node
            self._sleep(STATUS_POLL_S)
        return None

    def _apply(self, actions: Iterable[Action]) -> list[Any]:
        """Log and run the actions in turn, and return their results."""
        results = []
        context = ""
        for action in actions:
            if action.description:
                context = f"could not {action.description}: "
                log.info("%s: %s", self._host.name, action.description)
                self._result.changes.append(action.description)
            try:
                results.append(self._call(action))
            except HostError as error:
                raise HostError(f"{context}{error}") from None
        return results

    def _call(self, action: Action) -> Any:
        assert self._connection
        return self._connection.call(action)

    def _sleep(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise HostError("interrupted")
