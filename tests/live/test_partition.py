"""QTM on three hosts, of which one is killed and another is cut off and returns."""

import contextlib
import sys

import numpy as np
import pytest

import joulepace

from support.network import Network
from support.processes import JOULEPACE, WORKERS, eventually, run

pytestmark = pytest.mark.slow

STEPS = 60
# It holds the run at some steps until the test has played its part, and tells who is computing.
PROGRAM = f"""
import os, pathlib, sys, time, joulepace

def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)

def workers():
    return len(set(who(30)))

def on_step(done, steps):
    if done == 10:
        assert workers() == 3
        pathlib.Path("ready").touch()
        wait_for("struck")
    if done == 30:
        assert workers() == 1
        pathlib.Path("alone").touch()
        while workers() < 2:
            time.sleep(0.05)

with joulepace.Pool.connect(sys.argv[1], keys="me") as pool:
    who = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
    while workers() < 3:
        time.sleep(0.05)
    joulepace.qtm.run(pool=pool, schedule="awf-c", steps={STEPS}, progress=on_step).save("out.npz")
"""


def test_the_result_is_the_serial_one_bit_for_bit(launcher, tmp_path):
    def reached(name):
        assert program.poll() is None, program.output()
        return (tmp_path / name).exists()

    address = f"tcp://{Network.HUB_ADDRESS}:5570"
    (tmp_path / "controller.toml").write_text(f'listen = "{address}"\nkeys = "keys"')
    run("keys", "init", tmp_path / "keys")
    run("keys", "add", tmp_path / "keys", "me", "--role", "client", "--out", tmp_path / "me")
    with contextlib.closing(Network()) as network:
        launcher.spawn(*network.on("hub"), *JOULEPACE, "controller", "controller.toml")
        agents = {}
        for host in "abc":
            network.add_host(host)
            run("keys", "add", tmp_path / "keys", host, "--role", "agent", "--out", tmp_path / host)
            words = ["--controller", address, "--keys", host, "--state-dir", f"{host}-state"]
            words += ["--mock", "odroid-xu4", *WORKERS, 1]
            agents[host] = launcher.spawn(*network.on(host), *JOULEPACE, "agent", *words)
        program = launcher.spawn(*network.on("hub"), sys.executable, "-c", PROGRAM, address)
        eventually(lambda: reached("ready"), 60)
        agents["a"].kill()
        network.unplug("b")
        (tmp_path / "struck").touch()
        eventually(lambda: reached("alone"))
        eventually(lambda: "no answer from" in agents["b"].output().partition("joined")[2])
        network.plug("b")
        assert program.wait(60) == 0
    serial, found = joulepace.qtm.run(steps=STEPS), np.load(tmp_path / "out.npz")
    for name in ("x", "velocity", "density", "phase"):
        assert found[name].tobytes() == getattr(serial, name).tobytes()
