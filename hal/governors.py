"""Lists the kernel's governors that the mock board and the simulator run, with their tuning."""

# These are the values of `GovernorKind` in `_governors.pxd`, which has the formulas.
_ONDEMAND, _CONSERVATIVE, _SCHEDUTIL = range(3)

# Each has its kind, its period, and for ondemand its up_threshold and sampling_down_factor. The
# periods are those of a kernel with 250 ticks a second. The last is as Armbian sets it at boot.
GOVERNORS = {
    "ondemand": (_ONDEMAND, 0.008, 95, 1),
    "conservative": (_CONSERVATIVE, 0.008, 0, 1),
    "schedutil": (_SCHEDUTIL, 0.004, 0, 1),
    "ondemand-armbian": (_ONDEMAND, 0.2, 25, 10),
}
