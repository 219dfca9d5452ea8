"""Measures how far a controller grows while a viewer sends it one message of very many frames.

It starts a controller of its own on loopback. Usage: endless_message.py [TRIES]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import zmq

from joulepace.sim.testbed.processes import free_port
from joulepace.wire.client import ask_status
from joulepace.wire.keys import load_identity

JOULEPACE = [sys.executable, "-P", "-m", "joulepace"]
# Each case has the size of a frame, and the number of frames.
CASES = [(1 << 20, 512), (32 << 20, 16), (4096, 131_072), (0, 2_000_000)]


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def send(endpoint, identity, frame_bytes, frames):
    frame = zmq.Frame(bytes(frame_bytes))
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.curve_publickey = identity.public.encode()
        peer.curve_secretkey = identity.secret.encode()
        peer.curve_serverkey = identity.controller.encode()
        peer.linger = 20_000
        peer.connect(endpoint)
        for _ in range(frames - 1):
            peer.send(frame, zmq.SNDMORE, copy=False)
        peer.send(frame, copy=False)


def measure(folder, frame_bytes, frames, tries):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    (folder / "controller.toml").write_text(f'listen = "{endpoint}"\nkeys = "keys"')
    identity = load_identity(folder / "viewer")
    command = [*JOULEPACE, "controller", "controller.toml"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as controller:
        try:
            ask_status(endpoint, identity, 30)
            before_mb = peak_mb(controller.pid)
            for _ in range(tries):
                send(endpoint, identity, frame_bytes, frames)
                time.sleep(0.3)
            ask_status(endpoint, identity, 60)
            after_mb = peak_mb(controller.pid)
        finally:
            controller.terminate()
    print(f"{frames} frames of {frame_bytes} bytes: {before_mb:.0f} MB, then {after_mb:.0f} MB")


def main():
    with tempfile.TemporaryDirectory() as name:
        for words in ("init keys", "add keys viewer --role viewer --out viewer"):
            command = [*JOULEPACE, "keys", *words.split()]
            subprocess.run(command, cwd=name, check=True, capture_output=True)
        for frame_bytes, frames in CASES:
            measure(Path(name), frame_bytes, frames, int(sys.argv[1]) if sys.argv[1:] else 1)


if __name__ == "__main__":
    main()
