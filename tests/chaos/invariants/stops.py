"""Tells a stop of the controller that can put everything back from one that cannot."""


class StopJudge:
    """Follows the controller. Pass it each reading and each tick."""

    def __init__(self, rack):
        self._rack = rack
        self._answering_start = 0
        # This is set if the controller may have been kept from HAProxy since it was told to stop.
        self._was_hindered = False

    @property
    def has_answered(self):
        """Return whether the controller has answered since its last start."""
        return self._answering_start == self._rack.controller.starts

    @property
    def was_clean(self):
        """Return whether the controller, which has ended, could put everything back."""
        has_exited = self._rack.controller.process.returncode >= 0
        return has_exited and self.has_answered and not self._was_hindered

    def on_status(self, reading):
        self._answering_start = reading.start

    def on_tick(self):
        rack = self._rack
        is_hindered = (
            bool(rack.outages("haproxy"))
            or rack.has_bad_link("controller")
            or rack.has_fault("controller", "partition", "freeze", "kill")
            or rack.has_fault("haproxy", "reload")
        )
        self._was_hindered = is_hindered or (self._was_hindered and rack.controller.is_meant_to_end)
