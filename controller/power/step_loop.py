"""Runs the steps of every node's switch, on one thread."""

import asyncio
import contextlib
import threading

from joulepace.controller.power.node_switch import NodeSwitch


class StepLoop:
    """The loop has a task for each switch that has work.

    A task that waits for a dead plug holds no thread, so any number of those delay no other.
    """

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        # Only the loop's thread uses this. Setting a task's event ends its pause.
        self._tasks: dict[NodeSwitch, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._thread = threading.Thread(target=self._run, name="power-switches", daemon=True)
        self._thread.start()

    def step_soon(self, switch: NodeSwitch) -> None:
        """Have a switch take a step now, and further ones for as long as it has work."""
        self._loop.call_soon_threadsafe(self._start_or_hurry, switch)

    def close(self, timeout_s: float) -> None:
        """Cancel every task, and wait for the thread to end."""
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        # On leaving, the runner cancels the tasks and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def _start_or_hurry(self, switch: NodeSwitch) -> None:
        if switch in self._tasks:
            self._tasks[switch][1].set()
        else:
            hurry = asyncio.Event()
            self._tasks[switch] = self._loop.create_task(self._keep_stepping(switch, hurry)), hurry

    async def _keep_stepping(self, switch: NodeSwitch, hurry: asyncio.Event) -> None:
        # A library may swallow a cancellation, so the end is checked here too.
        while switch.has_work and not self._stopping.is_set():
            next_step_s = self._loop.time() + self._period_s
            hurry.clear()
            await switch.step()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(next_step_s):
                    await hurry.wait()
        del self._tasks[switch]
