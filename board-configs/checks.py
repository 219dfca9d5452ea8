"""What a board file's values must be. `hal` imports nothing of ours, so the rules are here."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from joulepace.common.address import host_port
from joulepace.common.schema import FieldError, Name, Rule, between, check, parse, whole
from joulepace.hal.power_model import BASE_RAIL
from joulepace.hal.sensors.smartpower_meter import NETWORK
from joulepace.hal.spec import I2C_ADDRESSES, SELF, BoardSpec, ClusterSpec, MeterSpec, SensorSpec

BAUDS = (9600, 19200, 38400, 57600, 115200, 230400, 460800, 500000, 576000, 921600)

_Mhz = Annotated[int, Rule("whole MHz, from 10 to 10000", lambda value: 10 <= value <= 10_000)]
_Millivolts = Annotated[int, Rule("whole millivolts, 100 to 5000", lambda mv: 100 <= mv <= 5000)]
_Watts = Annotated[float, between(0, 10_000)]
_Address = Annotated[int, Rule("from 0x40 to 0x4f, with the 0x", I2C_ADDRESSES.__contains__)]
_Ohms = Annotated[float, Rule("in ohms, from 0.00001 to 1", lambda ohms: 1e-5 <= ohms <= 1)]
_Bus = Annotated[
    str,
    Rule(
        'the name of a controller, such as "12c70000.i2c", since bus numbers move',
        lambda name: not re.fullmatch(r"((/dev/)?i2c-)?\d*", name),
    ),
]
_Baud = Annotated[int, Rule(f"one of {', '.join(map(str, BAUDS))}", BAUDS.__contains__)]
_Port = Annotated[
    str,
    Rule(
        "a path such as /dev/serial/by-id/..., or socket://HOST:23",
        lambda port: port and port.isprintable() and ("://" not in port or _is_socket(port)),
    ),
]


def _is_socket(port: str) -> bool:
    return port.startswith(NETWORK) and host_port(port, "socket") is not None


def check_board(spec: BoardSpec) -> None:
    check("base_w", _Watts, spec.base_w)
    check("constant_rails_w", dict[Name, _Watts], spec.constant_rails_w)
    check("total", tuple[Name, ...] | None, spec.total)
    for key, tables, check_table in (
        ("cluster", spec.cluster, _check_cluster),
        ("ina231", spec.ina231, _check_sensor),
        ("meter", spec.meter, _check_meter),
    ):
        for index, table in enumerate(tables):
            try:
                check_table(table)  # type: ignore[arg-type]
            except FieldError as error:
                raise FieldError(error.problem, key, f"[#{index + 1}]", *error.path) from None
    modelled = [*(each.name for each in spec.cluster), *spec.constant_rails_w, BASE_RAIL]
    _check_unique("cluster", "the name", modelled)
    _check_unique("cluster", "CPU", (cpu for each in spec.cluster for cpu in each.cpus))
    _check_unique("ina231", "the rail", (each.rail for each in spec.ina231))
    places = (f"{each.i2c_address:#x} {each.i2c_bus or ''}".strip() for each in spec.ina231)
    _check_unique("ina231", "the address", places)


def check_meters(spec: BoardSpec) -> None:
    check("metered_by", Name | None, spec.metered_by)
    _check_unique("meter", "the port", (each.port for each in spec.meter))
    if spec.metered_by and any(SELF in each.nodes.values() for each in spec.meter):
        raise FieldError("this board also reads a meter of its own; keep one of them", "metered_by")


def parse_meter(text: str) -> MeterSpec:
    """From MODEL:PORT[,baud=N][,ch0=NODE][,ch1=NODE]."""
    device, *settings = (word.strip() for word in text.split(","))
    model, _, port = device.partition(":")
    if not port:
        raise FieldError(f"{text!r} is not valid; it must be like smartpower3:/dev/ttyUSB0")
    table: dict[str, object] = {"model": model, "port": port}
    for key, _, value in (each.partition("=") for each in settings):
        table[key] = int(value) if key == "baud" and re.fullmatch("[0-9]{1,9}", value) else value
    meter = parse(MeterSpec, table)
    _check_meter(meter)
    return meter


def _check_cluster(cluster: ClusterSpec) -> None:
    check("name", Name, cluster.name)
    if not check("cpus", tuple[Annotated[int, whole(0, 8191)], ...], cluster.cpus):
        raise FieldError("empty; it must list the cluster's CPUs", "cpus")
    freqs_mhz = check("freqs_mhz", tuple[_Mhz, ...], cluster.freqs_mhz)
    _check_unique("freqs_mhz", "the frequency", freqs_mhz)
    for mhz in check("actions_mhz", tuple[_Mhz, ...], cluster.actions_mhz or ()):
        if freqs_mhz and mhz not in freqs_mhz:
            offered = ", ".join(map(str, freqs_mhz))
            raise FieldError(f"{mhz} is not valid; it must be one of {offered}", "actions_mhz")
    check("capacity", Annotated[int, whole(1, 1 << 20)], cluster.capacity)
    if model := cluster.model:
        for key in ("active_w_per_v2_ghz", "clock_w_per_v2_ghz", "leakage_w_per_v"):
            check(f"model.{key}", _Watts, getattr(model, key))
        check("model.voltages_mv", tuple[_Millivolts, ...], model.voltages_mv)
        if not 0 < len(model.voltages_mv) == len(freqs_mhz):
            counts = f"{len(model.voltages_mv)} voltages for {len(freqs_mhz)} frequencies"
            raise FieldError(f"{counts}; give one for each of freqs_mhz", "model.voltages_mv")


def _check_sensor(sensor: SensorSpec) -> None:
    check("rail", Name, sensor.rail)
    check("i2c_address", _Address, sensor.i2c_address)
    check("i2c_bus", _Bus | None, sensor.i2c_bus)
    check("shunt_ohm", _Ohms | None, sensor.shunt_ohm)


def _check_meter(meter: MeterSpec) -> None:
    check("port", _Port, meter.port)
    check("baud", _Baud, meter.baud)
    check("ch0", Name | None, meter.ch0)
    check("ch1", Name | None, meter.ch1)
    if meter.model == "smartpower2" and meter.ch1:
        raise FieldError("a smartpower2 has one channel, which is ch0", "ch1")


def _check_unique(key: str, what: str, values: Iterable[object]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise FieldError(f"{what} {value} is used twice", key)
