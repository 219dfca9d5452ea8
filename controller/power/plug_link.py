"""Connects a plug's settings to its model, and explains what goes wrong between them."""

import contextlib

from joulepace.common.errors import InputError
from joulepace.controller.power.models import MODELS
from joulepace.controller.power.plug import NoAnswerError, NoTimerError, PlugError, PlugStatus
from joulepace.controller.power.sequencer import Switch
from joulepace.controller.power.settings import PlugSettings


class PlugLink:
    """The link reads and switches one outlet. Its methods raise `PlugError`."""

    def __init__(self, settings: PlugSettings, timeout_s: float) -> None:
        # A controller without plugs is spared the library's memory.
        from joulepace.controller.power.http_client import HttpClient

        self.settings = settings
        self._client = HttpClient(settings.origin, timeout_s)
        self._plug = MODELS[settings.model](self._client.get, settings.channel)
        self._is_logged_in = False

    async def read(self) -> PlugStatus:
        """Return the outlet's state, without watts if its meter is not to be used."""
        if not self._is_logged_in:
            self._log_in()
        try:
            status = await self._plug.read()
        except NoAnswerError:
            raise
        except PlugError:
            # The operator may mend the password's file without a reload.
            self._is_logged_in = False
            if model := await self._other_model():
                raise PlugError(f'is of another model; set model = "{model}"') from None
            raise
        return status if self.settings.meter else PlugStatus(status.is_on)

    async def switch(self, switch: Switch) -> None:
        """Carry out a decision."""
        if switch.on:
            await self._plug.switch_on()
            return
        try:
            await self._plug.switch_off(switch.flip_back_s)
        except NoTimerError:
            # A halted board that is to boot loses nothing by a cut without a timer.
            if not switch.is_power_cycle:
                raise
            await self._plug.switch_off(None)

    def _log_in(self) -> None:
        try:
            password = self.settings.read_password()
        except InputError as error:
            raise PlugError(f"needs its `password_file`, but {error}") from None
        if password is not None:
            self._client.log_in(self._plug.authentication, self.settings.user, password)
        self._is_logged_in = True

    async def _other_model(self) -> str | None:
        for name, model in MODELS.items():
            with contextlib.suppress(PlugError):
                plug = model(self._client.get, self.settings.channel)
                if name != self.settings.model and await plug.is_this_model():
                    return name
        return None
