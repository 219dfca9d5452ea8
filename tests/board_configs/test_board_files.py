"""Board files: what they inherit, and how mistakes in them are refused."""

import dataclasses
import re

import pytest

from joulepace import InputError, board_configs
from joulepace.cli.board_options import parse_meter
from joulepace.hal.spec import BoardSpec, ClusterModel, ClusterSpec, MeterSpec, SensorSpec

from support import REPOSITORY

CLUSTER = '[[cluster]]\nname = "big"\ncpus = [0]\n'
MODEL = "active_w_per_v2_ghz = 1, clock_w_per_v2_ghz = 0, leakage_w_per_v = 0, voltages_mv"
SENSOR = '[[ina231]]\nrail = "x"\ni2c_address = 0x40\n'


def load(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return board_configs.load(str(tmp_path / "mine.toml"))


def test_no_two_bundled_boards_claim_one_device_tree():
    claims = [
        entry for name in board_configs.names() for entry in board_configs.load(name).compatible
    ]
    assert len(claims) == len(set(claims)) > 8


def test_the_xu3_lite_has_lower_top_frequencies():
    clusters = board_configs.load("Odroid-XU3-Lite").cluster
    assert [cluster.freqs_mhz[-1] for cluster in clusters] == [1300, 1800]


def test_a_file_inherits_what_it_leaves_out(tmp_path):
    mine = load(tmp_path, 'extends = "odroid-xu3"\nbase_w = 0\nina231 = []')
    assert (mine.base_w, mine.ina231, mine.compatible) == (0, (), ())
    assert mine.cluster == board_configs.load("odroid-xu3").cluster != ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "empty; it must have a key"),
        ("format = 2", "format: 2 is not valid; it must be 1; a higher one takes a newer"),
        ('extends = "odroid-xu5"', "extends: no board is named 'odroid-xu5' (did you mean"),
        ('governor = "ondemnad"', "governor: unknown key; the keys here are format, name"),
        (
            CLUSTER + "freqs_mhz = [1400000]",
            "freqs_mhz[#1]: 1400000 is not valid; it must be whole MHz",
        ),
        (CLUSTER + "freqs_mhz = [1.4]", "freqs_mhz[#1]: 1.4 is not valid"),
        (CLUSTER + "freqs_mhz = [600, 800]\nactions_mhz = [700]", "it must be one of 600, 800"),
        (CLUSTER + f"freqs_mhz = [600, 800]\nmodel = {{{MODEL} = [900]}}", "1 voltages for 2"),
        (CLUSTER + f"freqs_mhz = [600]\nmodel = {{{MODEL} = [900000]}}", "whole millivolts"),
        (CLUSTER + CLUSTER.replace("big", "small"), "cluster: CPU 0 is used twice"),
        (CLUSTER.replace("[0]", "[]"), "cluster[big].cpus: empty"),
        (SENSOR.replace("0x40", "40"), "from 0x40 to 0x4f, with the 0x"),
        (SENSOR + "shunt_ohm = 10000", "in ohms"),
        (SENSOR + 'i2c_bus = "i2c-1"', "bus numbers move"),
        (SENSOR + 'chip = "ina321"', "one of ina231, ina219"),
        (SENSOR + SENSOR.replace('"x"', '"y"'), "the address 0x40 is used twice"),
        ('meter = [{model = "smartpower3", port = "/dev/x", baud = 11520}]', "one of 9600, 19200"),
        ("base_w = -1", "base_w: -1 is not valid"),
        ('constant_rails_w = {"a b" = 1}', "constant_rails_w: 'a b' is not valid"),
        ("constant_rails_w = {base = 1}", "the name base is used twice"),
        ('metered_by = "a b"', "metered_by: 'a b' is not valid"),
        (CLUSTER + "capacity = 0", "cluster[big].capacity: 0 is not valid"),
        (CLUSTER + "freqs_mhz = [600, 600]", "the frequency 600 is used twice"),
        (
            'extends = "odroid-xu4"\n' + CLUSTER.replace("big", "gpu"),
            "the name gpu is used twice",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_file_and_key(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"mine\.toml: .*{re.escape(message)}"):
        load(tmp_path, text)


def test_a_name_may_hold_any_text(tmp_path):
    assert load(tmp_path, 'name = "My\\u00a0board"').name == "My board"


def test_a_meter_on_the_command_line(tmp_path):
    meter = parse_meter("SmartPower3:/dev/serial/by-path/usb-0:1:1.0, baud=500000,ch0=a,ch1=b")
    assert meter == MeterSpec("smartpower3", "/dev/serial/by-path/usb-0:1:1.0", 500000, "a", "b")
    spec = board_configs.choose(tmp_path, meters=[meter], metered_by="a", node="a").spec
    assert (spec.meter[0].nodes, spec.metered_by) == ({0: "self", 1: "b"}, None)
    with pytest.raises(InputError, match="a meter of its own"):
        board_configs.choose(tmp_path, meters=[meter], metered_by="c", node="a")
    with pytest.raises(InputError, match=r"the port \S+ is used twice"):
        board_configs.choose(tmp_path, meters=[meter, meter])
    with pytest.raises(InputError, match="metered_by: 'a b' is not valid"):
        board_configs.choose(tmp_path, metered_by="a b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("/dev/ttyUSB0", "like smartpower3:"),
        ("smartpower1:/dev/x", "one of smartpower2, smartpower3"),
        ("smartpower2:/dev/x,ch1=b", "has one channel"),
        ("smartpower3:/dev/x,ch2=b", "unknown key"),
        ("smartpower3:/dev/x,ch1", "ch1: '' is not valid"),
        ("smartpower3:rfc2217://x:1", "socket://HOST:23"),
    ],
)
def test_a_wrong_meter_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_meter(text)


def test_the_manual_has_every_key_and_board_and_its_examples_load(tmp_path):
    page = (REPOSITORY / "docs/boards.md").read_text()
    tables = (BoardSpec, ClusterSpec, ClusterModel, SensorSpec, MeterSpec)
    words = {field.name for table in tables for field in dataclasses.fields(table)}
    assert {word for word in (*words, *board_configs.names()) if f"`{word}`" not in page} == set()
    examples = re.findall(r"```toml\n(# \S+: a board file.*?)```", page, re.DOTALL)
    assert [load(tmp_path, example).format for example in examples] == [1, 1]
