"""Lets threads call a Numba function's machine code directly, whatever its arguments' types.

The driver is a Numba function itself, so Numba picks the types and unpacks the arguments, once for
each call. It passes them on to `_calls.pyx` with two functions that are generated here:

    entry(args, start, stop, value)   calls the body, and stores its result or its failure
    boxer(value)                      turns a result into a Python object

Numba is imported only once a program has given us one of its functions.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from joulepace.common.errors import InputError


def without_keywords(body: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function inside a `partial` that fixes only keywords, and those keywords."""
    if type(body) is functools.partial and not body.args:
        return body.func, body.keywords
    return body, {}


def is_nopython(body: Any) -> bool:
    """Tell whether a body is compiled by Numba, and needs no interpreter."""
    body, _ = without_keywords(body)
    if type(body).__name__ != "CPUDispatcher":
        return False
    if body.targetoptions.get("parallel"):
        raise InputError(
            f"{body.__name__} has parallel=True, and so starts threads of its own; "
            "leave that out, and loop over range(start, stop)"
        )
    return bool(body.targetoptions.get("nopython", True)) and not body.targetoptions.get("forceobj")


class Driver:
    """Hands a call's arguments to the callback, `on_unpacked`, as Numba has unpacked them."""

    def __init__(self, body: Any, callback_address: int) -> None:
        self._body, self._keywords = without_keywords(body)
        self._callback_address = callback_address
        self._signature = inspect.signature(self._body.py_func)
        self._plans: dict[tuple[Any, ...], tuple[Any, list[tuple[str, Any]]]] = {}

    def plan(self, count: int, keywords: Iterable[str]) -> tuple[Any, list[tuple[str, Any]]]:
        """Return `driver(call, *args)` for a way to call, which takes no keywords or defaults.

        With it come the name and the default of each argument after the first `count`. Raises
        `TypeError` if a call of the body would.
        """
        key = (count, *keywords)
        if key not in self._plans:
            self._signature.bind(*range(2 + count), **dict.fromkeys([*keywords, *self._keywords]))
            named = [
                each
                for each in self._signature.parameters.values()
                if each.kind != each.VAR_POSITIONAL
            ]
            further = [
                (each.name, self._keywords.get(each.name, each.default))
                for each in named[2 + count :]
            ]
            self._plans[key] = (
                _compile(self._body, self._callback_address, count + len(further)),
                further,
            )
        return self._plans[key]


@functools.lru_cache(256)
def _compile(body: Any, callback_address: int, count: int) -> Any:
    import numba
    from numba.extending import intrinsic

    def type_hand_over(typing_context: Any, call: Any, args: Any) -> Any:
        given = (numba.int64, numba.int64, *args)
        signature = typing_context.resolve_function_type(numba.typeof(body), given, {})
        compiled = body.overloads[signature.args]

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            _HandOver(context, builder, compiled, args).generate(callback_address, *values)
            return context.get_dummy_value()

        return numba.none(call, args), generate

    # Each argument has a name, since Numba would not copy a list's changes back out of `*args`.
    names = "".join(f"argument_{index}, " for index in range(count))
    driver = eval(
        f"lambda call, {names}: hand_over(call, ({names}))",
        {"hand_over": intrinsic(type_hand_over)},
    )
    return numba.njit(driver, no_cfunc_wrapper=True)


class _HandOver:
    """Generates the LLVM code with which a driver hands its arguments over to the threads."""

    def __init__(self, context: Any, builder: Any, compiled: Any, args_type: Any) -> None:
        from llvmlite import ir

        self._ir = ir
        self._context = context
        self._builder = builder
        self._compiled = compiled
        self._args_type = args_type
        self._result_type = compiled.signature.return_type
        self._pointer = ir.IntType(8).as_pointer()

    def generate(self, callback_address: int, call: Any, args: Any) -> None:
        """Call the callback, and raise the exception of any failure that it returns."""
        from numba.core import cgutils, types

        context, builder, pointer = self._context, self._builder, self._pointer
        entry, status_class, status_type = self._define_entry()
        boxer = pointer(None) if self._result_type == types.none else self._define_boxer()
        stored_types = context.get_value_type(self._result_type), status_type
        value_bytes = cgutils.intp_t(max(map(context.get_abi_sizeof, stored_types)))
        callback_type = self._ir.FunctionType(pointer, [pointer] * 4 + [cgutils.intp_t])
        callback = self._function_at(builder, callback_address, callback_type)
        pointers = [entry, boxer, cgutils.alloca_once_value(builder, args)]
        failure = builder.call(
            callback,
            [
                builder.inttoptr(call, pointer),
                *(builder.bitcast(each, pointer) for each in pointers),
                value_bytes,
            ],
        )
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, failure)):
            stored = builder.load(builder.bitcast(failure, status_type.as_pointer()))
            fields = cgutils.unpack_tuple(builder, stored, len(status_type.elements))
            context.call_conv.return_status_propagate(builder, status_class(*fields))

    def _define_entry(self) -> tuple[Any, Any, Any]:
        """Return the function, and the class and the LLVM type of the status that it may store."""
        from numba.core import cgutils, types

        ir, context, compiled = self._ir, self._context, self._compiled
        index = ir.IntType(64)
        entry, builder = self._define(
            "entry", ir.IntType(32), [self._pointer, index, index, self._pointer]
        )
        args, start, stop, value = entry.args
        args = builder.load(
            builder.bitcast(args, context.get_value_type(self._args_type).as_pointer())
        )
        given = [start, stop, *cgutils.unpack_tuple(builder, args, len(self._args_type))]
        given_types = types.int64, types.int64, *self._args_type
        wanted_types = compiled.signature.args
        if isinstance(wanted_types[-1], types.StarArgTuple | types.StarArgUniTuple):
            named = len(wanted_types) - 1
            rest_type = types.Tuple(given_types[named:])
            given[named:] = [context.make_tuple(builder, rest_type, given[named:])]
            given_types = (*given_types[:named], rest_type)
        casts = zip(given, given_types, wanted_types, strict=True)
        # The body is called by its address, since linking it in would compile it once more.
        body = self._function_at(
            builder,
            compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name),
            context.call_conv.get_function_type(self._result_type, wanted_types),
        )
        status, result = context.call_conv.call_function(
            builder,
            body,
            self._result_type,
            wanted_types,
            [context.cast(builder, *cast) for cast in casts],
        )
        stored_status = cgutils.pack_struct(builder, status)
        with builder.if_else(status.is_error) as (if_failed, otherwise):
            for branch, stored in ((if_failed, stored_status), (otherwise, result)):
                with branch:
                    builder.store(stored, builder.bitcast(value, stored.type.as_pointer()))
        builder.ret(builder.zext(builder.not_(status.is_error), ir.IntType(32)))
        return entry, type(status), stored_status.type

    def _define_boxer(self) -> Any:
        context = self._context
        boxer, builder = self._define("boxer", self._pointer, [self._pointer])
        value_type = context.get_value_type(self._result_type)
        value = builder.load(builder.bitcast(boxer.args[0], value_type.as_pointer()))
        python_api = context.get_python_api(builder)
        name = context.get_env_name(context.fndesc)
        environment = builder.load(context.declare_env_global(builder.module, name))
        manager = python_api.get_env_manager(
            context.environment, context.get_env_body(builder, environment), environment
        )
        builder.ret(python_api.from_native_value(self._result_type, value, manager))
        return boxer

    def _define(self, name: str, result: Any, parameters: list[Any]) -> tuple[Any, Any]:
        """Begin a function beside the driver, and return it with a builder for its code."""
        ir, module = self._ir, self._builder.module
        function = ir.Function(
            module, ir.FunctionType(result, parameters), module.get_unique_name(name)
        )
        function.linkage = "internal"
        return function, ir.IRBuilder(function.append_basic_block())

    def _function_at(self, builder: Any, address: int, function_type: Any) -> Any:
        constant = self._context.add_dynamic_addr(builder, address, info="joulepace")
        return builder.bitcast(constant, function_type.as_pointer())
