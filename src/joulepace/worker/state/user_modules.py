"""Carries the user's own modules, as source text, to workers that cannot import them."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

# This maps a module's name to the path and the content of its file.
ModuleSources = Mapping[str, tuple[str, bytes]]

_INSTALLED = re.compile("/(site|dist)-packages/")


class UserModuleCollector:
    """Finds the user's own modules in the caller: those in Python that were not installed."""

    def __init__(self) -> None:
        # This is replaced whenever it grows, so a change shows in its identity.
        self.sources: ModuleSources = {}
        # These are the names in `sources`, and "__main__". It is always the same set.
        self.names = {"__main__"}
        # This counts the times that modules were found to have been reloaded.
        self.reloads = 0
        self._seen: set[str] = set()
        self._specs: dict[str, object] = {}
        self._module_count = 0

    def refresh(self) -> None:
        """Look at the modules that have been imported or reloaded since the last time."""
        reloaded = {
            name
            for name, spec in self._specs.items()
            if getattr(sys.modules.get(name), "__spec__", spec) is not spec
        }
        if reloaded:
            self.reloads += 1
            self._seen -= reloaded
        elif len(sys.modules) == self._module_count:
            return
        modules = sys.modules.copy()
        self._module_count = len(modules)
        standard_library = sysconfig.get_path("stdlib") + "/"
        found = {}
        for name in modules.keys() - self._seen:
            self._seen.add(name)
            module = modules[name]
            # `getattr` would load a lazy module.
            origin = vars(module).get("__file__") if type(module) is ModuleType else None
            if not isinstance(origin, str) or name.partition(".")[0] in ("joulepace", "__main__"):
                continue
            is_installed = origin.startswith(standard_library) or _INSTALLED.search(origin)
            if origin.endswith(".py") and not is_installed:
                self._specs[name] = module.__spec__
                with contextlib.suppress(OSError):
                    found[name] = origin, Path(origin).read_bytes()
        if found:
            self.sources = {**self.sources, **found}
            self.names.update(found)


class UserModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Lets a worker import the sources that it was sent. A module installed there wins."""

    def __init__(self) -> None:
        self._sources: ModuleSources = {}

    def __contains__(self, module: object) -> bool:
        """Tell whether a module is one of the user's own."""
        return module == "__main__" or module in self._sources

    def install(self, sources: ModuleSources) -> None:
        """Make these modules importable, in place of any that were sent before."""
        self._sources = sources
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def import_module(self, name: str) -> None:
        """Import a module, also one that the caller has loaded from a path under any name."""
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            spec = self.find_spec(name, None)
            if spec is None or not f"{name}.".startswith(f"{error.name}."):
                raise
            sys.modules[name] = importlib.util.module_from_spec(spec)
            self.exec_module(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in self._sources:
            return importlib.util.spec_from_loader(name, self)
        # A package without an __init__.py is known only by the modules in it.
        if any(module.startswith(f"{name}.") for module in self._sources):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def get_filename(self, name: str) -> str:
        return self._sources[name][0]

    def get_data(self, path: str) -> bytes:
        for origin, content in self._sources.values():
            if origin == path:
                return content
        raise FileNotFoundError(path)
