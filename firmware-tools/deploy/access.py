"""What the agent's user may touch, as rules for sysusers, tmpfiles and udev."""

from joulepace.firmware_tools.deploy.inventory import Host
from joulepace.firmware_tools.deploy.paths import TMPFILES, USER, WORKER_USER

TMPFILES_COMMAND = ("/bin/systemd-tmpfiles", "--create")

_CPU = "/sys/devices/system/cpu"
# Old kernels have no policyN, and on new ones this is a link to it.
_POLICY = f"{_CPU}/cpu[0-9]*/cpufreq"
_WRITTEN = (
    *(f"{_POLICY}/scaling_{name}" for name in ("governor", "setspeed", "min_freq", "max_freq")),
    *(
        f"{folder}/{governor}/*"
        for folder in (f"{_CPU}/cpufreq", _POLICY)
        for governor in ("ondemand", "conservative", "schedutil", "interactive")
    ),
    "/sys/bus/i2c/drivers/INA231/*-00*/enable",
)
# These the kernel shows to root alone.
_READ = (
    f"{_POLICY}/cpuinfo_cur_freq",
    "/sys/class/powercap/intel-rapl:*/energy_uj",
    "/sys/bus/i2c/drivers/ina3221x/*-00*/iio:device{0,1,2,3}/in_power?_input",
)
# And these a Jetson may. They are only names, so all may read them, and go on doing so.
_NAMES = (
    "/sys/bus/i2c/drivers/ina3221x/*-00*/iio:device{0,1,2,3}/rail_name_?",
    "/sys/bus/i2c/drivers/ina3221/*-00*/hwmon/hwmon*/in?_label",
)


def groups(host: Host) -> list[str]:
    """Serial meters, the Raspberry Pi's firmware, and raw I2C, which also reaches regulators.

    Only a board file of the user's own can ask for raw I2C, so no other host is given it.
    """
    return ["dialout", "video", *(["i2c"] if host.board_file else [])]


def sysusers(host: Host) -> str:
    lines = [f'u {USER} - "joulepace agent"', *(f"g {each} -" for each in groups(host))]
    if host.workers:
        lines.append(f'u {WORKER_USER} - "joulepace loop workers"')
    return "\n".join(lines) + "\n"


def tmpfiles(granted: bool = True) -> str:
    """With `granted` false, the rules that give the kernel's own modes back."""
    group, write, read = (USER, "0664", "0440") if granted else ("root", "0644", "0400")
    # The tilde keeps a read-only file read-only.
    lines = [f"z {path} ~{write} root {group}" for path in _WRITTEN]
    lines += [f"z {path} {read} root {group}" for path in _READ]
    lines += [f"z {path} ~0644 - -" for path in _NAMES]
    return "\n".join(lines) + "\n"


def udev_rules(host: Host) -> str:
    """udev's own MODE and GROUP reach only files in /dev, so for sysfs it calls tmpfiles."""
    grant = f'RUN+="{" ".join(TMPFILES_COMMAND)} {TMPFILES}"'
    lines = [
        f'ACTION=="add", SUBSYSTEM=="powercap", {grant}',
        f'ACTION=="online", SUBSYSTEM=="cpu", {grant}',
        f'ACTION=="add|bind", SUBSYSTEM=="i2c", DRIVER=="INA231|ina3221*", {grant}',
    ]
    if host.board_file:
        lines.append('SUBSYSTEM=="i2c-dev", GROUP="i2c", MODE="0660"')
    return "\n".join(lines) + "\n"
