#!/usr/bin/env bash
# Makes a 32-bit ARM Python that runs under emulation, with neither root, chroot nor binfmt.
#
#   prepare.sh root DIR       unpacks Debian 12's armhf packages in DIR/root, and writes DIR/python
#   prepare.sh install DIR    installs the wheel in DIR/wheel for DIR/python
set -euo pipefail

command=$1
folder=$(realpath -m "$2")
root=$folder/root
repository=$(realpath "$(dirname "$0")/../..")
triplet=arm-linux-gnueabihf
# It writes the byte code, which is only good for the Python version that made it.
host_python=${HOST_PYTHON:-$repository/.venv/bin/python}

packages=(
    python3
    python3-{click,msgpack,numpy,serial,xxhash,zmq}
    python3-{hypothesis,pytest,pytest-timeout}
    # A program with a pool needs this, and a board that only lends workers does not.
    python3-threadpoolctl
)

fail() {
    echo "$0: $*" >&2
    exit 1
}

prepare_root() {
    rm -rf "$root" "$folder/python"
    "$repository/.ci/unpack-armhf" "$root" bookworm "${packages[@]}"
    "$host_python" -m compileall -qq -j 2 -x '/tests/' "$root"/usr/lib/python3{,.11} || true

    # -0 makes this script sys.executable, so that child processes are emulated too.
    cat >"$folder/python" <<SCRIPT
#!/bin/bash
root=$(printf %q "$root")
libraries=\$root/usr/lib/$triplet
exec qemu-arm-static -L "\$root" -0 $(printf %q "$folder/python") \\
    -E "LD_LIBRARY_PATH=\$libraries/blas:\$libraries/lapack" "\$root/usr/bin/python3.11" "\$@"
SCRIPT
    chmod +x "$folder/python"
    # Python finds its library from this file. PYTHONHOME would be ignored under -I.
    echo "home = $root/usr/bin" >"$folder/pyvenv.cfg"
}

prepare_install() {
    local site=$root/usr/local/lib/python3.11/dist-packages
    rm -rf "$site"
    "$host_python" -m zipfile --extract "$folder"/wheel/*.whl "$site"
    # These are the libraries that deploy copies to a board.
    "$host_python" -P - "$site" <<'PYTHON'
import sys
from pathlib import Path

from joulepace.firmware_tools.deploy.code_bundle import read_bundled_libraries

for name, data in read_bundled_libraries().items():
    path = Path(sys.argv[1], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
PYTHON
    "$host_python" -m compileall -q "$site"
}

for program in apt-get qemu-arm-static; do
    command -v "$program" >/dev/null ||
        fail "$program is missing; on Debian 12, run: apt-get install qemu-user-static"
done
"$host_python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' ||
    fail "Debian 12 has Python 3.11, so this needs it too: make clean test-arm PYTHON=python3.11"
mkdir -p "$folder"
"prepare_$command"
