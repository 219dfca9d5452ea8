"""Takes many hosts at once through survey, plan and steps, and sees that each agent joins."""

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
from joulepace.firmware_tools.deploy import paths as layout
from joulepace.firmware_tools.deploy.agent_service import service_of
from joulepace.firmware_tools.deploy.code_plan import ALL_NEEDS
from joulepace.firmware_tools.deploy.enrolment import needs_key
from joulepace.firmware_tools.deploy.inventory import Host, Inventory
from joulepace.firmware_tools.deploy.paths import Layout
from joulepace.firmware_tools.deploy.payload import CodeBundle
from joulepace.firmware_tools.deploy.plan import FILES, Plan, plan_install, plan_uninstall
from joulepace.firmware_tools.deploy.ssh import HostError, Session
from joulepace.firmware_tools.deploy.steps import Facts, Step
from joulepace.wire import keys
from joulepace.wire.agent_messages import SILENCE_S
from joulepace.wire.client import ask_status
from joulepace.wire.status import NodeStatus

log = logging.getLogger(__name__)

POLL_S = 0.2
# A controller reads its keys once a second, and an agent that comes too early waits much longer.
KEY_UPTAKE_S = 1.3


@dataclass(frozen=True)
class Job:
    inventory: Inventory
    identity: keys.Identity
    payload: CodeBundle
    # Where this machine reaches the controller. None: do not confirm.
    endpoint: str | None
    wait_s: float
    dry_run: bool
    uninstall: bool
    new_key: bool
    sudo_password: str = field(repr=False)


@dataclass
class Outcome:
    name: str
    result: Literal["unchanged", "changed", "planned", "failed"] = "failed"
    # Those that were begun, or in a dry run those that would be.
    changes: list[str] = field(default_factory=list)
    # None: not checked.
    joined: bool | None = None
    error: str | None = None
    # What the agent itself reports.
    problems: tuple[str, ...] = ()


def roll_out(job: Job, hosts: Sequence[Host], parallel: int) -> list[Outcome]:
    visits = [_Visit(job, host) for host in hosts]
    with ThreadPoolExecutor(parallel) as pool:
        try:
            return list(pool.map(_Visit.make, visits))
        finally:
            for visit in visits:
                visit.cancel()


class _Visit:
    def __init__(self, job: Job, host: Host) -> None:
        self._job, self._host = job, host
        self._place = Layout(host, job.inventory.controller)
        self._service = service_of(self._place)
        self._keys = Path(job.inventory.keys)
        self._outcome = Outcome(host.name)
        self._cancelled = threading.Event()
        self._session: Session | None = None

    def cancel(self) -> None:
        self._cancelled.set()
        if self._session:
            self._session.cut()

    def make(self) -> Outcome:
        outcome = self._outcome
        try:
            self._session = Session(self._host, self._job.inventory.ssh_config)
            with contextlib.closing(self._session):
                self._pause(0)
                self._session.log_in(self._job.sudo_password)
                self._carry_out()
        except (JoulepaceError, OSError, ValueError) as error:
            outcome.error = "\n".join(map(as_text, str(error).splitlines()))
            log.error("%s: failed", outcome.name)
        else:
            changed: Literal["planned", "changed"] = "planned" if self._job.dry_run else "changed"
            outcome.result = changed if outcome.changes else "unchanged"
        return outcome

    def _carry_out(self) -> None:
        job = self._job
        if not job.dry_run:
            self._call(Step("", "lock", {"folder": self._host.prefix or "/opt"}))
        facts = self._survey()
        if job.uninstall:
            self._uninstall(facts)
            return
        name, board = self._host.name, self._host.board_file
        authorised, is_revoked = (
            keys.authorised_peers(self._keys),
            keys.is_revoked(self._keys, name),
        )
        is_new = needs_key(name, facts.key, job.identity, authorised, is_revoked, job.new_key)
        board_text = read_text(board, MAX_SETTINGS_BYTES) if board else None
        trusted = job.identity.public if is_new else None
        plan = plan_install(self._place, job.payload, facts, board_text, trusted)
        if job.dry_run:
            self._outcome.changes = plan.changes
        else:
            self._install(plan, can_undo=facts.is_running and not is_new)

    def _survey(self) -> Facts:
        at = self._place.at
        questions: dict[str, object] = {
            "needs": ALL_NEEDS,
            "files": [at(each) for each in (*FILES, layout.RECEIPT)],
            "code": at(layout.CODE),
            "key": at(f"{layout.KEYS}/{keys.KEY_FILE}"),
        }
        found = self._call(Step("", "survey", questions))
        can_ask = found["has_systemd"] or not self._place.is_system
        found["is_running"] = can_ask and self._call(self._service.is_running)
        found["starts_at_boot"] = can_ask and self._call(self._service.starts_at_boot)
        return parse(Facts, found)

    def _install(self, plan: Plan, can_undo: bool) -> None:
        self._take(plan.stage)
        undo = plan.unconfigure
        try:
            self._take(plan.configure)
            for public in self._take(plan.key):
                keys.authorise(self._keys, self._host.name, public)
                self._pause(KEY_UPTAKE_S if self._job.endpoint else 0)
            self._take(plan.stop)
            # Or else the old agent's last report could pass for the new one's first.
            is_gone = not plan.start or self._await(online=False, timeout_s=SILENCE_S + 3)
            self._take(plan.swap)
            undo += plan.unswap
            self._take(plan.start)
            if self._job.endpoint and not is_gone:
                raise HostError("the controller hears another agent of this name; stop that one")
            self._confirm()
        except HostError as error:
            if can_undo and plan.configure:
                raise HostError(f"{error}\n{self._go_back(undo)}") from None
            raise
        self._take(plan.finish)

    def _go_back(self, undo: Iterable[Step]) -> str:
        try:
            for step in (self._service.stop, *undo, *self._service.start):
                self._call(step)
        except HostError:
            return "The agent that ran before could not be put back; deploy again."
        return "The agent that ran before was put back."

    def _uninstall(self, facts: Facts) -> None:
        plan = plan_uninstall(self._place, facts)
        key = facts.key
        is_authorised = key and keys.Peer(self._host.name, "agent", key.public) in (
            keys.authorised_peers(self._keys)
        )
        if self._job.dry_run:
            self._outcome.changes = plan.changes
        else:
            self._take(plan.stop + plan.finish)
        if is_authorised:
            self._outcome.changes.append("withdraw its key at the controller")
            if not self._job.dry_run:
                keys.withdraw(self._keys, self._host.name)

    def _confirm(self) -> None:
        if not self._job.endpoint:
            return
        node = self._await(online=True, timeout_s=self._job.wait_s)
        self._outcome.joined = node is not None
        if node is None:
            raise HostError(
                f"the agent did not join {self._place.controller} in {self._job.wait_s:g} s; "
                f"check that the host can reach that address. Its log ends:\n"
                f"{self._call(self._service.log)}"
            )
        self._outcome.problems = node.problems

    def _await(self, online: bool, timeout_s: float) -> NodeStatus | None:
        """The node, once the controller sees it so. An online one has also reported."""
        deadline_s = time.monotonic() + timeout_s
        unknown = NodeStatus(self._host.name, online=False)
        while self._job.endpoint and time.monotonic() < deadline_s:
            with contextlib.suppress(JoulepaceError):
                nodes = ask_status(self._job.endpoint, self._job.identity).nodes
                node = next((each for each in nodes if each.name == unknown.name), unknown)
                if node.online == online and not (online and node.gap_s is None):
                    return node
            self._pause(POLL_S)
        return None

    def _take(self, steps: Iterable[Step]) -> list[Any]:
        results, doing = [], ""
        for step in steps:
            if step.what:
                doing = f"could not {step.what}: "
                log.info("%s: %s", self._host.name, step.what)
                self._outcome.changes.append(step.what)
            try:
                results.append(self._call(step))
            except HostError as error:
                raise HostError(f"{doing}{error}") from None
        return results

    def _call(self, step: Step) -> Any:
        assert self._session
        return self._session.call(step.action, **step.arguments)

    def _pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise HostError("interrupted")
