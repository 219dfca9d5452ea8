"""Plugs that run Tasmota, whose commands are at https://tasmota.github.io/docs/Commands/."""

import re
from urllib.parse import quote

from joulepace.controller.power.plug import (
    NoTimerError,
    Plug,
    PlugError,
    PlugStatus,
    find,
    measured,
    not_understood,
    wrong_password,
)


class Tasmota(Plug):
    """Its counter is left unread: a step is 1 Wh as shipped, which is 15 minutes at 4 W."""

    # Tasmota also takes the password in the URL, from where it would reach logs.
    authentication = "basic"

    async def is_this_model(self) -> bool:
        answer = (await self._get("/cm?cmnd=Status")).body
        return "Status" in answer or "WARNING" in answer

    async def read(self) -> PlugStatus:
        state = (await self._run("Status 11")).get("StatusSTS")
        if not isinstance(state, dict):
            raise not_understood()
        is_on = self._is_on(state)
        power = find(await self._run("Status 10"), "StatusSNS", "ENERGY", "Power")
        if isinstance(power, list):
            power = find(power, self._channel)
        elif sum(bool(re.fullmatch(r"POWER\d*", key)) for key in state) > 1:
            # One figure for a whole strip is not this node's.
            power = None
        return PlugStatus(is_on, measured(power))

    async def switch_on(self) -> None:
        # A timer that is left only switches the outlet on once more.
        self._expect(await self._run(f"Power{self._relay} 1"), is_on=True)

    async def switch_off(self, flip_back_s: float | None) -> None:
        if flip_back_s:
            answer = await self._run(f"TimedPower{self._relay} {round(flip_back_s * 1000)},0")
            if answer.get("Command") == "Unknown":
                raise NoTimerError("has no timer to switch it back on; upgrade to Tasmota 13.4")
        else:
            # Without a value this clears the timer, which `Power` would leave running.
            await self._run(f"TimedPower{self._relay}")
            answer = await self._run(f"Power{self._relay} 0")
        self._expect(answer, is_on=False)

    @property
    def _relay(self) -> int:
        return self._channel + 1

    async def _run(self, command: str) -> dict[str, object]:
        answer = await self._ask(f"/cm?cmnd={quote(command)}")
        if "password" in str(answer.get("WARNING")):
            raise wrong_password()
        return answer

    def _is_on(self, state: dict[str, object]) -> bool:
        # A device with one relay leaves out its number.
        text = state.get(f"POWER{self._relay}", None if self._channel else state.get("POWER"))
        if text is None:
            raise self._no_such_channel()
        if text not in ("ON", "OFF"):
            raise PlugError("has its own words for ON and OFF; reset StateText1 and StateText2")
        return text == "ON"

    def _expect(self, answer: dict[str, object], *, is_on: bool) -> None:
        if self._is_on(answer) != is_on:
            raise PlugError("does not switch; check its PowerLock and PowerOnState")
