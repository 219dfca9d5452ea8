"""Finds the variables that a body can reach, by following the names in the user's own code."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.code_names import CodeNames, scan
from joulepace.worker.payloads import definitions, reducers
from joulepace.worker.state import variables
from joulepace.worker.state.variables import MISSING, Address

# Code that has one of these names can reach an attribute that it does not spell out.
_BY_STRING = frozenset(["getattr", "vars", "__dict__", "attrgetter", "getmembers"])
# And with these it can reach a global variable, or a module, that only a string names.
_GLOBALS_BY_STRING = frozenset(["globals", "eval", "exec"])
_MODULES_BY_STRING = frozenset(["import_module", "__import__", "modules"])
# These are the attributes under which a descriptor or a decorator keeps a function.
_INNER_FUNCTIONS = ("__func__", "fget", "fset", "func")
_SETTING_TYPES = (bool, int, float, str, type(None))

# This is told of each variable and its value, and returns the definitions that the value leads to.
OnVariable = Callable[[Address, Any], Iterable[Any]]


class Discovery:
    """One search from some functions, classes and modules.

    It errs towards too many variables: a module or class that the code reaches gives every
    attribute whose name appears anywhere in that code.
    """

    def __init__(
        self, own_modules: Container[str], shares_machine: bool, on_variable: OnVariable
    ) -> None:
        self._own_modules = own_modules
        self._shares_machine = shares_machine
        self._on_variable = on_variable
        # A worker is to import these modules.
        self.imports: dict[str, None] = {}
        # These are the global variables that the code spells out, and so is sure to need.
        self.named_globals: set[Address] = set()
        self.names: set[str] = set()
        # While this is current, a new search would find the same, unless a value leads elsewhere.
        self.snapshot = Snapshot()
        self._words: set[str] = set()
        self._pending: list[Any] = []
        self._visited: dict[int, Any] = {}
        self._tracked: set[Address] = set()
        self._modules: list[ModuleType] = []
        self._classes: list[type] = []

    def run(self, roots: Iterable[Any]) -> None:
        """Report every variable that these definitions lead to."""
        self.snapshot.expect(sys.modules.__len__, len(sys.modules))
        self._pending += roots
        while self._pending:
            while self._pending:
                definition = self._pending.pop()
                if id(definition) not in self._visited:
                    self._visited[id(definition)] = definition
                    self._visit(definition)
            for module in self._modules:
                self._track_module_attributes(module)
            for cls in self._classes:
                self._track_class_attributes(cls)

    def _visit(self, definition: Any) -> None:
        if isinstance(definition, ModuleType):
            self._import(definition.__name__)
            self._modules.append(definition)
            return
        is_imported = definitions.is_imported(definition)
        if is_imported:
            self._import(definition.__module__)
            self._track(_address_of(definition))
        if isinstance(definition, type):
            self._pending += filter(self._is_own, [*definition.__mro__[1:], type(definition)])
            if is_imported:
                self._classes.append(definition)
            else:
                token = definitions.class_token(definition)
                self._report(Address("", (token,), is_inside=True), definition)
        elif type(definition) is FunctionType:
            self._visit_code(definition)

    def _visit_code(self, function: FunctionType) -> None:
        module = definitions.home_module(function, self._own_modules)
        if module is None:
            return
        code = scan(function.__code__)
        self.names |= code.names
        self._words |= code.words
        self.named_globals.update(Address(module, (name,)) for name in code.globals)
        by_string = (
            code.words & function.__globals__.keys() if code.names & _GLOBALS_BY_STRING else ()
        )
        for name in sorted({*code.globals, *by_string}):
            self._track(Address(module, (name,)))
        for name in _imported_by(code, function.__globals__.get("__package__")):
            if name in self._own_modules and name in sys.modules and name != "__main__":
                self._pending.append(sys.modules[name])

    def _import(self, name: str) -> None:
        if name != "__main__" and name not in self.imports and name in sys.modules:
            self.imports[name] = None
            # A reload gives a module a new one.
            table = vars(sys.modules[name])
            self.snapshot.expect_entry(table, "__spec__", table.get("__spec__", MISSING))

    def _track_module_attributes(self, module: ModuleType) -> None:
        name, table = module.__name__, vars(module)
        if name in self._own_modules:
            self.snapshot.expect(table.__len__, len(table))
            for attribute in [*self._named_among(table), *table.keys() & {"__getattr__"}]:
                self._track(Address(name, (attribute,)))
            return
        # An installed package may be set up in another way on another machine.
        package = name.partition(".")[0]
        has_settings = self._shares_machine and package not in sys.stdlib_module_names
        for attribute in sorted(self.names & table.keys()):
            value = table[attribute]
            if isinstance(value, ModuleType):
                # After `import scipy.linalg`, only `scipy` is a variable.
                is_submodule = sys.modules.get(f"{name}.{attribute}") is value
                if is_submodule and id(value) not in self._visited:
                    self._pending.append(value)
            elif has_settings and type(value) in _SETTING_TYPES and not attribute.startswith("_"):
                self._track(Address(name, (attribute,)))

    def _track_class_attributes(self, cls: type) -> None:
        attributes = variables.class_attributes(cls)
        # Any method may be called from outside the user's code, as `__call__` and `fit` are.
        methods = [name for name, value in attributes.items() if variables.is_method(value)]
        self.snapshot.expect(vars(cls).__len__, len(vars(cls)))
        for name in [*methods, *self._named_among(attributes)]:
            self._track(_address_of(cls).child(name))

    def _named_among(self, table: dict[str, Any]) -> list[str]:
        """Return the names in a table that the code may use."""
        named = (self.names | self._words) & table.keys()
        if self.names & _BY_STRING:
            named |= {name for name, value in table.items() if not isinstance(value, ModuleType)}
        return sorted(name for name in named if not name.startswith("__"))

    def _track(self, address: Address) -> None:
        if address in self._tracked:
            return
        self._tracked.add(address)
        table = definitions.globals_in_caller(address.module)
        if len(address.path) > 1:
            table = vars(variables.find(table, address.path[:-1]))
        value = table.get(address.path[-1], MISSING)
        if _is_defined_at(address, value):
            self.snapshot.expect_entry(table, address.path[-1], value)
            self._enter(address, value)
        else:
            self._report(address, value)

    def _enter(self, address: Address, definition: Any) -> None:
        """Follow a definition that a worker gets by importing its module."""
        if isinstance(definition, type):
            self._pending.append(definition)
        elif type(definition) is FunctionType and (
            module := definitions.home_module(definition, self._own_modules)
        ):
            self._import(module)
            self._pending.append(definition)
            # A generated method, such as a dataclass's, differs between versions of Python.
            is_generated = definition.__code__.co_filename.startswith("<")
            if not (is_generated and address.path[-1].startswith("__")):
                self._report(address._replace(is_inside=True), definition)
        else:
            # Only their code is followed, since they have no address.
            self._pending += getattr(
                getattr(definition, "dispatcher", None), "registry", {}
            ).values()
            for name, inner in _inner_functions(definition).items():
                self._enter(address.child(name), inner)

    def _report(self, address: Address, value: Any) -> None:
        self._pending += self._on_variable(address, value)

    def _is_own(self, cls: type) -> bool:
        return cls.__module__ in self._own_modules


def _address_of(definition: Any) -> Address:
    return Address(definition.__module__, tuple(definition.__qualname__.split(".")))


def _inner_functions(value: Any) -> dict[str, Any]:
    if isinstance(value, type) or not variables.is_method(value):
        return {}
    inner = {name: getattr(value, name, None) for name in _INNER_FUNCTIONS}
    found = {name: function for name, function in inner.items() if callable(function)}
    return found or ({"__wrapped__": value.__wrapped__} if definitions.is_wrapper(value) else {})


def _is_defined_at(address: Address, value: Any) -> bool:
    """Tell whether a module's source gives this function, class or method that very name."""
    if not address.is_importable or not (callable(value) or variables.is_method(value)):
        return False
    if reducers.is_dispatcher(value):
        return False
    if isinstance(value, type | FunctionType) and _address_of(value) == address:
        return True
    return any(_is_defined_at(address, inner) for inner in _inner_functions(value).values())


def _imported_by(code: CodeNames, package: str | None) -> set[str]:
    """Return the modules that some code may import, with the packages that those are in."""
    modules = set(code.words) if code.names & _MODULES_BY_STRING else set()
    for name, level in code.imports:
        with contextlib.suppress(ImportError, TypeError):
            parts = importlib.util.resolve_name("." * level + name, package).split(".")
            modules.update(".".join(parts[: count + 1]) for count in range(len(parts)))
    return modules
