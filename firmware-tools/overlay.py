"""Builds a device-tree overlay that declares INA231 sensors added to an I2C bus."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError, JoulepaceError
from joulepace.hal.spec import CHIPS

# These are the Exynos 5422's two header buses. A path merges into any tree, whereas a label needs
# a tree with symbols.
BUSES = {"i2c_1": "/soc/i2c@12c70000", "hsi2c_5": "/soc/i2c@12cb0000"}
# The INA260 has no shunt to declare.
SHUNT_CHIPS = tuple(chip for chip in CHIPS if chip != "ina260")

_SOURCE = """\
// Written by `joulepace firmware overlay`.
/dts-v1/;
/plugin/;

/ {{
\tfragment@0 {{
\t\ttarget-path = "{bus}";

\t\t__overlay__ {{
\t\t\tstatus = "okay";
\t\t\t#address-cells = <1>;
\t\t\t#size-cells = <0>;
{sensors}\t\t}};
\t}};
}};
"""
_SENSOR = """
\t\t\tpower-sensor@{address:x} {{
\t\t\t\tcompatible = "ti,{chip}";
\t\t\t\treg = <{address:#x}>;
\t\t\t\tshunt-resistor = <{shunt_uohm}>;
\t\t\t}};
"""


@dataclass(frozen=True)
class Overlay:
    """Describes sensors of one kind on one bus."""

    # The path of the bus's node.
    bus: str
    chip: str
    addresses: tuple[int, ...]
    shunt_uohm: int

    @property
    def source(self) -> str:
        """Return the overlay as device-tree source."""
        sensors = (
            _SENSOR.format(address=address, chip=self.chip, shunt_uohm=self.shunt_uohm)
            for address in self.addresses
        )
        return _SOURCE.format(bus=self.bus, sensors="".join(sensors))

    def compile(self) -> bytes:
        """Return the contents of the `.dtbo` file."""
        return _run("dtc", "-@", "-I", "dts", "-O", "dtb", "-", source=self.source)


def find_bus(base: Path, bus: str) -> str:
    """Return the path of a bus as the tree `base` spells it."""
    nodes = _node_paths(base)
    name = bus.lower().rpartition("/")[2]
    found = [node for node in nodes if node == bus]
    if not found:
        # Old trees have capitals, and no /soc.
        found = [node for node in nodes if node.lower().rpartition("/")[2] == name]
    if len(found) != 1:
        buses = ", ".join(node for node in nodes if "i2c@" in node.rpartition("/")[2]) or "none"
        raise InputError(f"{base} has no bus {bus}; pass one of its own as --bus: {buses}")
    return found[0]


def check_merge(base: Path, overlay: Overlay) -> None:
    """Merge as the boot loader will, since a failure there can leave a board without a tree."""
    addresses = [f"{address:x}" for address in overlay.addresses]
    ours = {f"{overlay.bus}/power-sensor@{address}" for address in addresses}
    for node in _node_paths(base):
        stem, _, address = node.rpartition("@")
        is_on_bus = stem.rpartition("/")[0] == overlay.bus and node not in ours
        if is_on_bus and address.lower() in addresses:
            raise InputError(f"{base} has {node} at that address; strap the sensor to another")
    with tempfile.TemporaryDirectory() as folder:
        compiled, merged = Path(folder, "overlay.dtbo"), Path(folder, "merged.dtb")
        compiled.write_bytes(overlay.compile())
        _run("fdtoverlay", "-i", str(base.absolute()), "-o", str(merged), str(compiled))


def _node_paths(base: Path) -> list[str]:
    with base.open("rb") as file:
        if file.read(4) != b"\xd0\x0d\xfe\xed":
            raise InputError(f"{base} is not a compiled device tree; pass the board's .dtb file")
    paths = []
    names = []
    source = _run("dtc", "-q", "-I", "dtb", "-O", "dts", str(base.absolute()))
    for line in map(str.strip, source.decode(errors="replace").splitlines()):
        if line.endswith("{"):
            names.append(line.split()[-2])
            paths.append("/" + "/".join(names[1:]))
        elif line == "};":
            names.pop()
    return paths


def _run(program: str, *arguments: str, source: str = "") -> bytes:
    if not shutil.which(program):
        raise JoulepaceError(f"{program} is missing; run: apt-get install device-tree-compiler")
    done = subprocess.run([program, *arguments], input=source.encode(), capture_output=True)
    if done.returncode:
        raise JoulepaceError(f"{program} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
