"""Runs the console command against a real pty, on whose far end the test plays the board."""

import contextlib
import json
import os
import random
import select
import subprocess
import tty

import pytest

from joulepace.firmware_tools.boot_watch import PRESS_FOR_S, STOP_KEYS, BootWatch

from support.processes import JOULEPACE, eventually, run

BANNER = b"\r\n\r\nU-Boot 2017.05-15377-gedb23d4 (Aug 24 2017) for ODROID-XU4\r\n\r\n"
COUNTDOWN = b"Press quickly 'Enter' twice to stop autoboot:  1 "


class FakeBoard:
    def __init__(self, folder):
        self.port = folder / "ttyUSB0"
        self.plug()

    def plug(self):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port.symlink_to(os.ttyname(self._slave))

    def unplug(self):
        self.port.unlink()
        os.close(self._master)
        os.close(self._slave)

    def send(self, data):
        os.write(self._master, data)

    def receive(self, timeout_s=0):
        ready = select.select([self._master], [], [], timeout_s)[0]
        return os.read(self._master, 4096) if ready else b""


@pytest.fixture
def board(tmp_path):
    board = FakeBoard(tmp_path)
    yield board
    board.unplug()


@contextlib.contextmanager
def console(board, *words):
    command = [*JOULEPACE, "firmware", "console", board.port, "--json", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"listening" in process.stderr.readline()
            yield process
        finally:
            process.kill()


def outcome(process):
    output, errors = process.communicate(timeout=30)
    return process.returncode, json.loads(output), errors


@pytest.mark.slow
def test_it_stops_at_the_prompt(board):
    with console(board, "--stop") as process:
        board.send(BANNER + COUNTDOWN)
        assert board.receive(30).startswith(b"\r\r")
        board.send(b"\b\b\b 0 \r\nExynos5422 # ")
        status, report, _ = outcome(process)
    assert (status, report["prompt"]) == (0, "Exynos5422 #")


@pytest.mark.slow
def test_a_capture_sends_nothing_and_keeps_escapes_from_the_terminal(board, tmp_path):
    boot = BANNER + COUNTDOWN + b"\x1b[2J\x1b]0;title\x07\xff\r\nodroid login: "
    (tmp_path / "boot.log").write_bytes(b"earlier\n")
    with console(board, "--until", "login: ", "--log", tmp_path / "boot.log") as process:
        assert "another program" in run("firmware", "console", board.port, status=2).stderr
        board.send(boot)
        status, _, shown = outcome(process)
    assert (status, board.receive()) == (0, b"")
    assert (tmp_path / "boot.log").read_bytes() == b"earlier\n" + boot
    assert b"ODROID-XU4" in shown
    assert b"\x1b" not in shown


@pytest.mark.slow
def test_it_outlives_an_unplugged_adapter(board, tmp_path):
    log = tmp_path / "boot.log"
    with console(board, "--until", "second", "--log", log) as process:
        board.send(b"first\n")
        eventually(lambda: log.read_bytes() == b"first\n")
        board.unplug()
        board.plug()
        eventually(lambda: b"is back" in process.stderr.readline())
        board.send(b"second")
        status, report, _ = outcome(process)
    assert (status, report["gaps"], log.read_bytes()) == (0, 1, b"first\nsecond")


@pytest.mark.slow
def test_endless_noise_meets_the_deadline_and_blames_the_baud_rate(board):
    noise = random.Random(1)
    with console(board, "--stop", "--seconds", "0.5") as process:
        eventually(lambda: board.send(noise.randbytes(40)) or process.poll())
        status, report, _ = outcome(process)
    assert status == 1
    assert "baud rate" in report["problem"]


def test_silence_and_a_wrong_port(board, tmp_path):
    assert "TX pin" in run("firmware", "console", board.port, "--seconds", 0.1, status=1).stderr
    assert "by-id" in run("firmware", "console", tmp_path / "gone", status=2).stderr
    assert "serial port" in run("firmware", "console", __file__, status=2).stderr


@pytest.mark.parametrize("prompt", ["Exynos5422 #", "ODROID-XU3 #", "=>", "Tegra210 (P3450) #"])
def test_a_boot_that_arrives_byte_by_byte(prompt):
    watch = BootWatch(stop=True, until=None)
    boot = b"Hit any key to stop autoboot:  2 \r\n" + prompt.encode() + b" "
    assert b"".join(watch.on_bytes(bytes([byte]), 0.0) for byte in boot) == STOP_KEYS
    assert watch.prompt == prompt


def test_a_running_system_is_neither_typed_at_nor_taken_for_u_boot():
    watch = BootWatch(stop=True, until=None)
    assert watch.on_bytes(b"Starting kernel ...\r\nodroid # ", 0.0) == b""
    assert not watch.is_finished
    assert watch.on_bytes(BANNER, 1.0) == STOP_KEYS
    assert watch.on_bytes(b"", 2.0) == b""
    assert watch.on_bytes(COUNTDOWN, 3.0) == watch.on_bytes(b"", 3.5) == STOP_KEYS
    assert watch.on_bytes(b"", 4.0 + PRESS_FOR_S) == b""
    assert not watch.is_finished


def test_a_boot_that_goes_on_is_reported():
    watch = BootWatch(stop=True, until=None)
    watch.on_bytes(BANNER + COUNTDOWN, 0.0)
    assert watch.on_bytes(b"\r\nStarting kernel ...", 3.0) == b""
    assert watch.has_missed
