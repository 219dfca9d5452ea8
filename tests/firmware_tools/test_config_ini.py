"""Tests the reading and editing of an Odroid's `config.ini`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import InputError
from joulepace.firmware_tools import boot_partition
from joulepace.firmware_tools.config_ini import ConfigIni

from support.processes import run, run_json

STOCK = b"""[generic]
# Ours, caf\xe9 shelf
macaddr=00:1e:06:61:7a:39

; 933 / 825 / 728 / 633
ddr_freq = 825   ; slower saves power
overlay_profile=
overlays="spi0 i2c0"

[overlay_custom]
overlays="i2c1"

[overlay_bare]
vout=dvi
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.ini").write_bytes(STOCK)
    return tmp_path / "config.ini"


@pytest.mark.slow
def test_an_edit_has_a_diff_and_a_backup_and_changes_only_its_values(path):
    words = ["firmware", "config", path, "--set", "ddr_freq=633", "--add-overlay", "ina231.dtbo"]
    assert '+overlays="spi0 i2c0 ina231"' in run(*words, "--dry-run").stdout
    assert [file.read_bytes() for file in path.parent.iterdir()] == [STOCK]
    assert "-ddr_freq = 825" in run(*words).stdout
    edited = STOCK.replace(b"= 825", b"= 633").replace(b'i2c0"', b'i2c0 ina231"')
    assert path.read_bytes() == edited
    again = run_json(*words)
    assert (again["diff"], again["backup"], again["overlays"][-1]) == ("", None, "ina231")
    run("firmware", "config", path, "--remove-overlay", "spi0")
    assert [file.read_bytes() for file in sorted(path.parent.glob("*.bak*"))] == [STOCK, edited]


def test_the_profile_decides_which_list_is_edited(path):
    run("firmware", "config", path, "--add-overlay", "ina231", "--set", "overlay_profile=custom")
    expected = STOCK.replace(b"profile=", b"profile=custom").replace(b'"i2c1"', b'"i2c1 ina231"')
    assert path.read_bytes() == expected


def test_a_profile_without_a_list_leaves_the_generic_one_in_force():
    ini = ConfigIni(STOCK.replace(b"profile=", b"profile=bare"))
    ini.add_overlay("ina231")
    ini.set("vout", "hdmi")
    assert bytes(ini).endswith(b"[overlay_bare]\nvout=hdmi\n")
    assert b'overlays="spi0 i2c0 ina231"' in bytes(ini)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"[generic]", b"[generic]\noverlays=x\n"),
        (b"[generic]\r\na=1\r\n\r\n[b]\r\n", b"[generic]\r\na=1\r\noverlays=x\r\n\r\n[b]\r\n"),
        (b"[generic]\noverlays=a\noverlays=b", b'[generic]\noverlays=a\noverlays="b x"'),
        (b"[generic]\n  overlays : a ; why\n", b'[generic]\n  overlays : "a x" ; why\n'),
        (b"[generic]\r\noverlays=\r\n", b"[generic]\r\noverlays=x\r\n"),
        (b"[generic]\n;overlays=a\n", b"[generic]\noverlays=x\n;overlays=a\n"),
        (b"overlays=a\n[generic]\n", b"overlays=a\n[generic]\noverlays=x\n"),
    ],
)
def test_files_as_people_leave_them(before, after):
    ini = ConfigIni(before)
    ini.add_overlay("x")
    assert bytes(ini) == after


@pytest.mark.slow
@given(st.from_regex(r"([!#-:<-~]( ?[!#-:<-~]){0,20})?", fullmatch=True))
def test_a_value_reads_back_beside_a_comment(value):
    ini = ConfigIni(b"[generic]\nvideoconfig=old ; why\n")
    ini.set("videoconfig", value)
    assert ConfigIni(bytes(ini)).settings == {"videoconfig": value}
    assert bytes(ini).endswith(b" ; why\n")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ddr_freq", "825000", "one of 633, 728, 825, 933"),
        ("ddr_frq", "825", 'did you mean "ddr_freq"'),
        ("hpd", "true", 'did you mean "HPD"'),
        ("overlay_profile", "costum", "empty or bare or custom"),
        ("macaddr", "01:1e:06:61:7a:39", "unicast"),
        ("videoconfig", "a\nbootcmd=reset", "printable"),
        ("overlays", "a,b", "spaces between"),
        ("overlays", "a" * 190, "shorten it"),
    ],
)
def test_a_bad_setting_is_refused_with_the_valid_ones(key, value, message):
    with pytest.raises(InputError, match=message):
        ConfigIni(STOCK).set(key, value)


def test_one_bad_setting_keeps_the_good_ones_from_being_written(path):
    done = run("firmware", "config", path, "--set", "vout=dvi", "--set", "ddr_freq=1", status=2)
    assert f"{path}: ddr_freq" in done.stderr
    assert [file.read_bytes() for file in path.parent.iterdir()] == [STOCK]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xef\xbb\xbf" + STOCK, "byte-order mark"),
        ("[generic]\n".encode("utf-16"), "byte-order mark"),
        (STOCK.replace(b"\n", b"\r"), "line ends"),
        (b"[Generic]\n", "lower case"),
        (b"ODROIDXU-UBOOT-CONFIG\n", "boot script"),
        (b"", r"\[generic\]"),
    ],
)
def test_a_file_that_u_boot_would_not_read(data, message):
    with pytest.raises(InputError, match=message):
        ConfigIni(data)


def test_what_u_boot_would_skip_in_silence_is_reported(path):
    path.write_bytes(STOCK.replace(b"profile=", b"profile=gone\nsetenv a b\nddr_frq=633"))
    path.with_name("boot.ini").write_text("\nODROIDXU-UBOOT-CONFIG\n")
    path.with_name("overlays").mkdir()
    path.with_name("overlays").joinpath("spi0.dtbo").touch()
    found = boot_partition.warnings(path, boot_partition.load(path))
    expected = ["line 8 is", "'gone'", "ddr_freq", "first bytes", "never loads", "i2c0.dtbo"]
    assert all(part in warning for part, warning in zip(expected, found, strict=True))
