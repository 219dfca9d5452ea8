"""Carries the user's own modules, as text, to workers that cannot import them."""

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

# By module name: its file's name and text.
Texts = Mapping[str, tuple[str, bytes]]

_INSTALLED = re.compile("/(site|dist)-packages/")


class Collector:
    """In the caller. A module is the user's own if it is Python text and was not installed."""

    def __init__(self) -> None:
        # A new object whenever there are more.
        self.texts: dict[str, tuple[str, bytes]] = {}
        self._seen: set[str] = set()
        self._count = 0

    def refresh(self) -> None:
        if len(sys.modules) == self._count:
            return
        modules = sys.modules.copy()
        self._count, standard = len(modules), sysconfig.get_path("stdlib") + "/"
        found = {}
        for name in modules.keys() - self._seen:
            self._seen.add(name)
            # Not `getattr`, which would load a lazy module.
            module = modules[name]
            origin = vars(module).get("__file__") if type(module) is ModuleType else None
            if not isinstance(origin, str) or name.partition(".")[0] in ("joulepace", "__main__"):
                continue
            is_installed = origin.startswith(standard) or _INSTALLED.search(origin)
            if origin.endswith(".py") and not is_installed:
                with contextlib.suppress(OSError):
                    found[name] = origin, Path(origin).read_bytes()
        if found:
            self.texts = self.texts | found


class Finder(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """In a worker. It is asked last, so a module that is installed there wins."""

    def __init__(self) -> None:
        self._texts: Texts = {}

    def offer(self, texts: Texts) -> None:
        self._texts = texts
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in self._texts:
            return importlib.util.spec_from_loader(name, self)
        # A package without an __init__.py.
        if any(each.startswith(f"{name}.") for each in self._texts):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def get_filename(self, name: str) -> str:
        return self._texts[name][0]

    def get_data(self, path: str) -> bytes:
        for origin, text in self._texts.values():
            if origin == path:
                return text
        raise FileNotFoundError(path)
