"""Fits a machine's power as a straight line in its load, without NumPy, so that agents can too."""

# Until the load has varied, the line is taken to rise by this share of the mean power.
PRIOR_RISE_SHARE = 0.6
# That guess counts as much as readings whose loads have this variance.
PRIOR_LOAD_VARIANCE = 0.0005
# Once this many readings are in, one counts as at most this factor off the line.
SETTLED_READINGS = 10
MAX_ERROR_FACTOR = 1.5


def load_of(busy_share: float, speed: float, exponent: float = 2.0) -> float:
    """Return the load of cores that are so busy at that share of their top frequency.

    Power grows with the frequency to a power of 1 at a fixed voltage, and of up to 3 otherwise.
    """
    return float(busy_share * speed**exponent)


class PowerFit:
    """This least-squares line from load to watts forgets, so that no wrong reading lasts."""

    def __init__(self, memory_readings: int) -> None:
        self.readings = 0
        self._memory_readings = memory_readings
        self._mean_load = self._mean_w = self._load_variance = self._covariance = 0.0

    @property
    def load_stddev(self) -> float:
        """Return how widely the loads have varied, which says how well the slope is known."""
        return float(self._load_variance**0.5)

    @property
    def rise_w(self) -> float:
        """Return what a load of 1 adds to the power at rest."""
        prior = PRIOR_LOAD_VARIANCE * PRIOR_RISE_SHARE * self._mean_w
        slope = (self._covariance + prior) / (self._load_variance + PRIOR_LOAD_VARIANCE)
        # The power at rest cannot be negative.
        return max(min(slope, self._mean_w / max(self._mean_load, 1e-9)), 0.0)

    def power_w(self, load: float) -> float:
        """Return the power to expect at a load, or 0 before the first reading."""
        return self._mean_w + self.rise_w * (load - self._mean_load)

    def proportional_w(self, load: float) -> float:
        """Return the power at a load if none were drawn at rest, which bounds it from above."""
        return self._mean_w * max(load / max(self._mean_load, 1e-9), 1.0)

    def learn(self, load: float, power_w: float) -> None:
        """Take one reading."""
        if self.readings >= SETTLED_READINGS:
            # The slope may still be a guess, so a new load may rightly bring any power up to this.
            most_w = MAX_ERROR_FACTOR * max(self.power_w(load), self.proportional_w(load))
            power_w = min(power_w, most_w or power_w)
        self.readings += 1
        weight = 1 / min(self.readings, self._memory_readings)
        load_step, power_step_w = load - self._mean_load, power_w - self._mean_w
        self._mean_load += weight * load_step
        self._mean_w += weight * power_step_w
        self._load_variance = (1 - weight) * (self._load_variance + weight * load_step**2)
        self._covariance = (1 - weight) * (self._covariance + weight * load_step * power_step_w)
