"""Shelly's plugs and relays of the second and later generations.

The interface is at https://shelly-api-docs.shelly.cloud/gen2/ComponentsAndServices/Switch.
"""

from joulepace.controller.power.plug import (
    Plug,
    PlugStatus,
    body_of,
    find,
    measured,
    not_understood,
)

_J_PER_WH = 3600
# This is the code in the answer to a call that names a component which the device lacks.
_NOT_FOUND = -105


class Shelly(Plug):
    """Its counter has steps of 1 mWh, or 3.6 J."""

    authentication = "digest"

    async def is_this_model(self) -> bool:
        return measured((await self._get("/shelly")).body.get("gen")) not in (None, 1)

    async def read(self) -> PlugStatus:
        status = await self._call("GetStatus")
        is_on = status.get("output")
        if not isinstance(is_on, bool):
            raise not_understood()
        total_wh = measured(find(status, "aenergy", "total"))
        counter_j = None if total_wh is None else total_wh * _J_PER_WH
        return PlugStatus(is_on, measured(status.get("apower")), counter_j)

    async def switch_on(self) -> None:
        await self._call("Set", "&on=true")

    async def switch_off(self, flip_back_s: float | None) -> None:
        timer = f"&toggle_after={flip_back_s:g}" if flip_back_s else ""
        await self._call("Set", f"&on=false{timer}")

    async def _call(self, method: str, arguments: str = "") -> dict[str, object]:
        answer = await self._get(f"/rpc/Switch.{method}?id={self._channel}{arguments}")
        if answer.body.get("code") == _NOT_FOUND:
            raise self._no_such_channel()
        return body_of(answer)
