"""The code that goes to a host: this very package, and compiled modules that fit the host."""

import base64
import hashlib
import importlib.metadata
import importlib.resources
import io
import os
import platform
import re
import sysconfig
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError

# The same as in setup.py: results must not depend on who compiled the code.
COMPILE_ARGS = ("-O3", "-ffp-contract=off", "-g0")
# The modules that have C files too: the folder of those, and more arguments.
C_PARTS = {
    "joulepace/qtm/_mwls": ("joulepace/qtm/kernels", ("-fno-math-errno", "-fno-tree-vectorize"))
}
COMPILED_SOURCES = (".pyx", ".pxd", ".c", ".h")

# All that an agent itself needs. Most of the others need NumPy.
_AGENT_MODULES = ("joulepace/agent/_sampler.pyx", "joulepace/worker/chunk_messages.pyx")
_HERE = Path(__file__).parent
_PACKAGE = _HERE.parent.parent


@dataclass(frozen=True)
class CodeBundle:
    """Files are keyed by their path in the code's folder."""

    version: str
    sources: Mapping[str, bytes]
    # Those of this installation, which need a C library at least as new as ours.
    own_modules: Mapping[str, bytes]
    own_libc: str
    wheel_modules: Mapping[str, bytes]

    @property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(data).hexdigest() for name, data in self.sources.items()}

    def stems(self, has_workers: bool) -> list[str]:
        """The compiled modules that a host needs, without their endings."""
        # The module of a loop's body may import any of the public interface.
        parts = ("agent", "worker", "pool", "qtm")
        return [
            name.removesuffix(".pyx")
            for name in sorted(self.sources)
            if name in _AGENT_MODULES
            or (has_workers and name.endswith(".pyx") and name.split("/")[1] in parts)
        ]

    def ready_made(self, name: str, libc: str) -> bytes | None:
        fits = bool(libc) and _numbers(libc) >= _numbers(self.own_libc)
        return self.wheel_modules.get(name) or (self.own_modules.get(name) if fits else None)

    def archive(self, modules: Mapping[str, bytes]) -> str:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in {**self.sources, **modules}.items():
                archive.writestr(name, data)
        return base64.b64encode(buffer.getvalue()).decode()


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall("[0-9]+", version)]


def gather(wheels: Iterable[Path] = (), use_own_modules: bool = True) -> CodeBundle:
    version = importlib.metadata.version("joulepace")
    metadata = f"Metadata-Version: 2.1\nName: joulepace\nVersion: {version}\n"
    sources = {
        "__main__.py": (_HERE / "start.py").read_bytes(),
        f"joulepace-{version}.dist-info/METADATA": metadata.encode(),
    }
    # Debian 12's cloudpickle cannot read the functions that a newer one has packed.
    for path in importlib.resources.files("cloudpickle").iterdir():
        if path.name.endswith(".py"):
            sources[f"cloudpickle/{path.name}"] = path.read_bytes()
    own_modules = {}
    # In a checkout, the package's parts are links.
    for folder, _, names in os.walk(_PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names):
            name = str(path.relative_to(_PACKAGE.parent))
            if path.suffix in (".py", ".toml", *COMPILED_SOURCES):
                sources[name] = path.read_bytes()
            elif use_own_modules and name.endswith(sysconfig.get_config_var("EXT_SUFFIX")):
                own_modules[name] = path.read_bytes()
    wheel_modules: dict[str, bytes] = {}
    for wheel in wheels:
        wheel_modules |= _modules_of(wheel, sources)
    return CodeBundle(version, sources, own_modules, platform.libc_ver()[1], wheel_modules)


def _modules_of(wheel: Path, sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """Only these are taken, so that every host runs the same Python code as the controller."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            names = [
                each for each in archive.namelist() if each.endswith((".so", *COMPILED_SOURCES))
            ]
            files = {name: archive.read(name) for name in names}
    except zipfile.BadZipFile:
        raise InputError(f"{wheel} is not a wheel; `make arm-wheel` builds one") from None
    for name, data in sources.items():
        if name.endswith(COMPILED_SOURCES) and files.get(name) != data:
            raise InputError(
                f"{wheel} was not built from this joulepace, since {name} differs; "
                "build it again, or leave out --wheel to compile on the hosts"
            )
    return {name: data for name, data in files.items() if name.endswith(".so")}
