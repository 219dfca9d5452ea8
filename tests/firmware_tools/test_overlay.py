"""Overlays go through the real dtc, and are merged by the real fdtoverlay."""

import subprocess
from pathlib import Path

import click
import pytest

from joulepace import InputError
from joulepace.cli.firmware import overlay

from support.processes import program_or_skip, run, run_json

# The two header buses of an XU4 are disabled here, as in the mainline tree.
TREE = """/dts-v1/;
/ {
    #address-cells = <1>; #size-cells = <1>;
    soc {
        #address-cells = <1>; #size-cells = <1>; ranges;
        i2c_1: i2c@12c70000 {
            reg = <0x12c70000 0x100>; #address-cells = <1>; #size-cells = <0>; status = "disabled";
            eeprom@4a { reg = <0x4a>; };
        };
        hsi2c_5: i2c@12cb0000 { reg = <0x12cb0000 0x1000>; status = "disabled"; };
    };
};
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    program_or_skip("dtc", "device-tree-compiler")
    monkeypatch.chdir(tmp_path)


def base(*flags, source=TREE):
    subprocess.run(["dtc", "-q", *flags, "-o", "base.dtb", "-"], input=source.encode(), check=True)
    return "base.dtb"


def merged(node, key, kind="s"):
    subprocess.run(["fdtoverlay", "-i", "base.dtb", "-o", "merged.dtb", "ina231.dtbo"], check=True)
    words = ["fdtget", "-t", kind, "merged.dtb", node, key]
    return subprocess.check_output(words, text=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-@",)], ids=["without symbols", "with symbols"])
def test_the_default_merges_and_enables_its_bus(flags):
    base(*flags)
    run("firmware", "overlay")
    sensor = "/soc/i2c@12c70000/power-sensor@40"
    assert merged("/soc/i2c@12c70000", "status") == "okay"
    assert merged("/soc/i2c@12cb0000", "status") == "disabled"
    assert merged(sensor, "compatible") == "ti,ina231"
    assert (merged(sensor, "reg", "x"), merged(sensor, "shunt-resistor", "u")) == ("40", "10000")
    # The source that was written is the one that was compiled, and dtc has no remark on it.
    again = subprocess.run(["dtc", "-@", "-O", "dtb", "ina231.dts"], capture_output=True)
    assert (again.stdout, again.stderr) == (Path("ina231.dtbo").read_bytes(), b"")


def test_several_sensors_on_the_other_bus():
    words = ["--bus", "hsi2c_5", "--address", "41", "--address", "0x4A", "--shunt-mohm", "2.5"]
    report = run_json("firmware", "overlay", *words, "--base", base())
    assert report["addresses"] == [0x41, 0x4A]
    for address in ("41", "4a"):
        assert merged(f"/soc/i2c@12cb0000/power-sensor@{address}", "shunt-resistor", "u") == "2500"


def test_an_old_tree_spells_the_bus_in_capitals():
    run("firmware", "overlay", "--base", base(source=TREE.replace("@12c7", "@12C7")))
    assert merged("/soc/i2c@12C70000/power-sensor@40", "compatible") == "ti,ina231"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--bus", "i2c1"], "pins 27 and 28"),
        (["--bus", '/soc"; };'], "path of a node"),
        (["--bus", "/soc/i2c@7e804000"], "/soc/i2c@12c70000, /soc/i2c@12cb0000"),
        (["--address", "64"], "0x40 to 0x4f"),
        (["--address", "4a"], "eeprom@4a"),
        (["--shunt-mohm", "0.01"], "from 0.1 to 1000"),
        (["--out", "base.dtb"], "must end in .dtbo"),
        (["--base", __file__], "not a compiled device tree"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, words, message):
    with pytest.raises((InputError, click.UsageError), match=message):
        overlay(["--base", base(), *words], standalone_mode=False)
    assert [path.name for path in tmp_path.iterdir()] == ["base.dtb"]


def test_an_edited_source_is_kept(tmp_path):
    overlay([], standalone_mode=False)
    overlay([], standalone_mode=False)
    (tmp_path / "ina231.dts").write_text("mine")
    assert "--force" in run("firmware", "overlay", status=2).stderr
    assert (tmp_path / "ina231.dts").read_text() == "mine"
