"""Collects the code that goes to hosts: this package, a few libraries, and compiled modules."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import platform
import re
import sysconfig
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError

# Hosts get copies of these pure-Python libraries, rather than Debian's packages.
BUNDLED_LIBRARIES = (
    # Debian 12's version cannot read the functions that a newer one has pickled.
    "cloudpickle",
    # These decode a user's board file. Deploy could not install their packages under a prefix.
    "bs4",
    "chardet",
    # bs4 imports these.
    "soupsieve",
    "typing_extensions",
)

_COMPILED_SUFFIXES = (".pyx", ".pxd", ".c", ".h")
_COMPILATION_FILE = "joulepace/firmware_tools/compilation.py"
# The agent needs no other compiled modules than these. Most of the others need NumPy.
_AGENT_PREFIXES = ("joulepace/agent/", "joulepace/hal/")
# The module of a loop's body may import any part of the public interface.
_WORKER_PREFIXES = (*_AGENT_PREFIXES, "joulepace/worker/", "joulepace/pool/", "joulepace/qtm/")
_HERE = Path(__file__).parent
_PACKAGE = _HERE.parent.parent


@dataclass(frozen=True)
class PrebuiltModules:
    """Holds the compiled modules of one wheel, or of this installation."""

    # The keys are file names, whose suffixes say which processor and Python they are for.
    files: Mapping[str, bytes]
    # The oldest glibc that they run on. It is empty if a wheel's name does not say.
    min_libc: tuple[int, ...]


@dataclass(frozen=True)
class CodeBundle:
    """Holds all the code that any host may need, keyed by its path in the host's code folder."""

    version: str
    sources: Mapping[str, bytes]
    # The first that fits a host is used.
    prebuilt: Sequence[PrebuiltModules]

    @property
    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each source file."""
        return {name: hashlib.sha256(data).hexdigest() for name, data in self.sources.items()}

    def compiled_modules(self, has_workers: bool) -> list[str]:
        """Return the compiled modules that a host needs, as paths without a suffix."""
        prefixes = _WORKER_PREFIXES if has_workers else _AGENT_PREFIXES
        return [
            name.removesuffix(".pyx")
            for name in sorted(self.sources)
            if name.endswith(".pyx") and name.startswith(prefixes)
        ]

    def find_prebuilt(self, name: str, libc: str) -> bytes | None:
        """Return the compiled file `name`, if there is one that runs on that version of glibc."""
        for modules in self.prebuilt:
            if name in modules.files and _parse_version(libc) >= modules.min_libc:
                return modules.files[name]
        return None

    def archive(self, modules: Mapping[str, bytes]) -> str:
        """Return the sources and `modules` as a zip file in Base64."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in {**self.sources, **modules}.items():
                archive.writestr(name, data)
        return base64.b64encode(buffer.getvalue()).decode()


def affects_compilation(name: str) -> bool:
    """Return whether compiled modules are out of date once this source file has changed."""
    return name.endswith(_COMPILED_SUFFIXES) or name == _COMPILATION_FILE


def collect_code(wheels: Iterable[Path] = (), use_own_modules: bool = True) -> CodeBundle:
    """Read this installation's code, and the compiled modules of wheels or folders of wheels."""
    version = importlib.metadata.version("joulepace")
    metadata = f"Metadata-Version: 2.1\nName: joulepace\nVersion: {version}\n"
    sources = {
        "__main__.py": (_HERE / "start.py").read_bytes(),
        f"joulepace-{version}.dist-info/METADATA": metadata.encode(),
        **read_bundled_libraries(),
        **_read_package(_PACKAGE, (".py", ".toml", *_COMPILED_SUFFIXES)),
    }
    prebuilt = [
        _read_wheel(wheel, sources) for path in wheels for wheel in _find_wheels(path, version)
    ]
    if use_own_modules:
        own_files = _read_package(_PACKAGE, (sysconfig.get_config_var("EXT_SUFFIX"),))
        prebuilt.append(PrebuiltModules(own_files, _parse_version(platform.libc_ver()[1])))
    return CodeBundle(version, sources, prebuilt)


def read_bundled_libraries() -> dict[str, bytes]:
    """Return the source files of `BUNDLED_LIBRARIES`, as they are installed here."""
    files: dict[str, bytes] = {}
    for name in BUNDLED_LIBRARIES:
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):
            raise InputError(f"the Python module {name} is missing; install joulepace with pip")
        origin = Path(spec.origin)
        if spec.submodule_search_locations:
            files |= _read_package(origin.parent, (".py",))
        else:
            files[origin.name] = origin.read_bytes()
    return files


def _read_package(package: Path, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    files = {}
    # In a checkout, some of our subpackages are links.
    for folder, _, names in os.walk(package, followlinks=True):
        for name in names:
            if name.endswith(suffixes):
                path = Path(folder, name)
                files[str(path.relative_to(package.parent))] = path.read_bytes()
    return files


def _find_wheels(path: Path, version: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    wheels = sorted(path.glob(f"joulepace-{version}-*.whl"))
    if not wheels:
        raise InputError(f"{path} holds no wheel of joulepace {version}; `make wheels` builds them")
    return wheels


def _read_wheel(wheel: Path, sources: Mapping[str, bytes]) -> PrebuiltModules:
    """Take only the compiled modules, so that every host runs the controller's own Python code."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            files = {
                name: archive.read(name)
                for name in archive.namelist()
                if name.endswith(".so") or affects_compilation(name)
            }
    except zipfile.BadZipFile:
        raise InputError(f"{wheel} is not a wheel; `make wheels` builds them") from None
    for name, data in sources.items():
        if affects_compilation(name) and files.get(name) != data:
            raise InputError(
                f"{wheel} was not built from this joulepace, since {name} differs; "
                "build it again, or leave out --wheel to compile on the hosts"
            )
    libc_tags = re.findall(r"manylinux_(\d+_\d+)_", wheel.name)
    return PrebuiltModules(
        files={name: data for name, data in files.items() if name.endswith(".so")},
        min_libc=min(map(_parse_version, libc_tags), default=()),
    )


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)))
