"""Shelly's plugs and relays of the first generation."""

from joulepace.controller.power.plug import Plug, PlugStatus, find, measured, not_understood


class ShellyGen1(Plug):
    """Its counter is left unread: it has whole watt-minutes, and needs a set clock."""

    authentication = "basic"

    async def is_this_model(self) -> bool:
        about = (await self._get("/shelly")).body
        return "type" in about and "gen" not in about

    async def read(self) -> PlugStatus:
        status = await self._ask("/status")
        if not isinstance(status.get("relays"), list):
            raise not_understood()
        is_on = find(status, "relays", self._channel, "ison")
        if not isinstance(is_on, bool):
            raise self._no_such_channel()
        meter = find(status, "meters", self._channel)
        # A Shelly 1 has no meter, and gives a constant of the user's without any `total`.
        is_real = find(meter, "is_valid") is True and find(meter, "total") is not None
        # A Shelly 2 has one meter for both of its relays.
        is_shared = find(status, "relays", 1) is not None and find(status, "meters", 1) is None
        power_w = measured(find(meter, "power")) if is_real and not is_shared else None
        return PlugStatus(is_on, power_w)

    async def switch_on(self) -> None:
        await self._ask(f"/relay/{self._channel}?turn=on")

    async def switch_off(self, flip_back_s: float | None) -> None:
        timer = f"&timer={flip_back_s:g}" if flip_back_s else ""
        await self._ask(f"/relay/{self._channel}?turn=off{timer}")
