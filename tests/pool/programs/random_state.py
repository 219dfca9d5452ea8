"""Makes programs with many kinds of state, changes that, and compares each call with a serial one.

The arguments are a seed, and the keywords of `Pool`. It prints a count of each outcome as JSON.
"""

import importlib
import json
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

import joulepace

PROGRAMS = 40
CALLS = 5
HEADER = """
import array, collections, ctypes, dataclasses, decimal, enum, fractions, functools, io, locale
import math, os, queue, re, string, sys, threading, time, types
import numpy as np
"""

# A kind has its definition, an expression that reads it, and a statement that sets it to `value`.
# Each @ becomes a name of its own.
CARRIED = [
    ("@ = 1", "@", "globals()['@'] = value"),
    ("@ = {'a': [1]}", "@['a'][0]", "@['a'][0] = value"),
    ("@ = np.ones(5)", "@[3]", "@[3] = value"),
    ("@ = np.ones(300_000)", "@[123_456]", "@[123_456] = value"),
    ("@ = np.ones((40, 40)).T[::2]", "@[3, 5]", "@[3, 5] = value"),
    ("@ = np.array([1, None])", "@[0]", "@[0] = value"),
    ("@ = np.ma.array([1, 2])", "@[0]", "@[0] = value"),
    ("@ = [[1] for _ in range(5000)]", "@[4321][0]", "@[4321][0] = value"),
    ("@ = types.SimpleNamespace(a=1)", "@.a", "@.a = value"),
    ("@ = collections.deque([1], 1)", "@[0]", "@.append(value)"),
    ("@ = collections.defaultdict(int, a=1)", "@['a']", "@['a'] = value"),
    ("@ = {1}", "max(@)", "@.clear(); @.add(value)"),
    ("@ = bytearray([1])", "@[0]", "@[0] = value"),
    ("@ = array.array('d', [1])", "@[0]", "@[0] = value"),
    ("@ = ctypes.c_int(1)", "@.value", "@.value = value"),
    ("@ = io.StringIO('1')", "int(@.getvalue())", "@.seek(0); @.truncate(); @.write(str(value))"),
    ("class @: a = 1", "@.a", "@.a = value"),
    ("class @: a = 1\nclass @sub(@): pass", "@sub().a", "@.a = value"),
    ("class @:\n def f(self): return 1", "@().f()", "@.f = lambda self: value"),
    ("class @:\n a = 1\n @@classmethod\n def f(cls): return cls.a", "@.f()", "@.a = value"),
    ("class @c:\n __slots__ = ['a']\n@ = @c(); @.a = 1", "@.a", "@.a = value"),
    ("@@dataclasses.dataclass\nclass @c: a: int = 1\n@ = @c()", "@.a", "@.a = value"),
    ("class @c(enum.Enum): A = 1\n@ = {@c.A: 1}", "@[@c.A]", "@[@c.A] = value"),
    ("@key = object(); @ = {@key: 1}", "@[@key]", "@[@key] = value"),
    ("def @(a=1): return a", "@()", "@.__defaults__ = (value,)"),
    ("def @(): return @.a\n@.a = 1", "@()", "@.a = value"),
    ("def @(): return 1", "@()", "globals()['@'] = lambda: value"),
    ("def @(): return 1", "@()", "@.__code__ = eval(f'lambda: {value}').__code__"),
    ("@ = (lambda a: lambda: a)(1)", "@()", "@.__closure__[0].cell_contents = value"),
    ("@ = functools.partial(dict, a=1)", "@()['a']", "@.keywords['a'] = value"),
    ("@ = 1", "globals()['@']", "globals()['@'] = value"),
    ("os.environ['@'] = '1'", "int(os.getenv('@'))", "os.environ['@'] = str(value)"),
    ("", "decimal.getcontext().prec", "decimal.getcontext().prec = value"),
    ("", "sys.getrecursionlimit()", "sys.setrecursionlimit(1000 + value)"),
    ("", "np.get_printoptions()['precision']", "np.set_printoptions(precision=value)"),
    ("np.a@ = 1", "np.a@", "np.a@ = value"),
]
NOT_CARRIED = [
    ("@ = ctypes.CDLL('./libstate.so'); @.get_scale.restype = ctypes.c_double",
     "@.get_scale()", "@.set_scale(ctypes.c_double(value))"),
    ("", "getattr(math, 'a@', 1)", "math.a@ = value"),
    ("", "len(string.digits)", "string.digits = '0' * value"),
    ("@ = threading.local()", "getattr(@, 'a', 1)", "@.a = value"),
    ("@ = types.SimpleNamespace(a=1, lock=threading.Lock())", "@.a", "@.a = value"),
    ("@ = queue.Queue()", "@.qsize()", "@.put(value)"),
    ("@a = 1\n@@functools.cache\ndef @(): return @a", "@()", "@(); globals()['@a'] = value"),
]  # fmt: skip


def with_name(text, name):
    return "@".join(half.replace("@", name) for half in text.split("@@"))


def make_program(rng, number):
    """Define a program in `__main__` or a module. Return its body, and what changes its state."""
    is_carried = rng.random() < 0.7
    kinds = rng.sample(CARRIED, 3) + ([] if is_carried else [rng.choice(NOT_CARRIED)])
    parts = [
        [with_name(text, f"v{number}_{index}") for text in kind] for index, kind in enumerate(kinds)
    ]
    text = HEADER + "".join(f"{definition}\n" for definition, _, _ in parts)
    for index, (_, _, change) in enumerate(parts):
        text += f"def change{number}_{index}(value): {change}\n"
    text += textwrap.dedent(f"""
        def body{number}(start, stop):
            return np.arange(start, stop)[:, None] + [{", ".join(read for _, read, _ in parts)}]
    """)
    place = rng.choice(["main", "module", "through a module", "imported in the body"])
    if place == "main":
        table = globals()
        exec(text, table)
    else:
        Path(f"module{number}.py").write_text(text)
        importlib.invalidate_caches()
        table = vars(module := importlib.import_module(f"module{number}"))
    body = table[f"body{number}"]
    if place == "through a module":
        body = lambda start, stop: getattr(module, f"body{number}")(start, stop)  # noqa: E731
    elif place == "imported in the body":
        exec(
            f"def outer(a, b):\n import module{number} as m\n return m.body{number}(a, b)",
            globals(),
        )
        body = globals()["outer"]
    return body, [table[f"change{number}_{index}"] for index in range(len(parts))], is_carried, text


def main():
    rng, outcomes = Random(int(sys.argv[1])), Counter()
    sys.path.insert(0, ".")
    with joulepace.Pool(**json.loads(sys.argv[2])) as pool:
        for number in range(PROGRAMS):
            body, changes, is_carried, text = make_program(rng, number)
            loop = pool.loop(body, schedule=rng.choice(["auto", "static", "gss"]))
            was_told = False
            for _ in range(CALLS):
                for change in rng.sample(changes, rng.randrange(len(changes) + 1)):
                    change(rng.randrange(2, 100))
                n = rng.choice([2, 10, 5000])
                with warnings.catch_warnings(record=True, action="always") as said:
                    try:
                        outcome = "right" if np.array_equal(loop(n), body(0, n)) else "wrong"
                    except joulepace.InputError as error:
                        outcome, said[:] = "refused", [error]
                was_told |= bool(said)
                assert outcome == "right" or was_told, f"a silent difference in\n{text}"
                assert not (is_carried and was_told), f"{said[0]} in\n{text}"
                outcomes[outcome + (", told" if was_told else "")] += 1
    print(json.dumps(outcomes))


main()
