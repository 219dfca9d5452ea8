"""`joulepace chunks`."""

import itertools
from typing import Annotated, Any

import click

from joulepace.cli import options
from joulepace.controller.loops.dispatcher import Limits
from joulepace.controller.loops.pool import WorkerCount
from joulepace.controller.loops.preview import round_robin
from joulepace.controller.loops.techniques import TECHNIQUES
from joulepace.controller.loops.techniques.base import Technique
from joulepace.controller.loops.techniques.profiled import Fac, Fsc, Profile, Tap
from joulepace.controller.loops.techniques.weighted import Wf
from joulepace.wire.errors import InputError
from joulepace.wire.schema import OneOf, between, check, suggest, whole

MAX_CHUNKS = 1_000_000
_Scale = Annotated[float, between(1e-30, 1e30)]
_Cost = Annotated[float, between(0, 1e30)]
_PARAMETERS: dict[str, Any] = {
    "mu": _Scale,
    "sigma": _Cost,
    "h": _Cost,
    "alpha": _Cost,
    "weights": tuple[_Scale, ...],
    "slowdown": tuple[_Scale, ...],
}
# A pool measures these, and here nothing runs.
_NEEDED = {"fsc": ("h", "sigma"), "fac": ("mu", "sigma"), "tap": ("mu", "sigma")}


def _size(value: str) -> int | str:
    return int(value) if value.isdecimal() else value


@click.command("chunks")
@click.argument("technique", type=options.Checked(Annotated[str, OneOf(tuple(TECHNIQUES))]))
@click.option(
    "-n",
    type=options.Checked(Annotated[int, whole(0, 10**15)], click.INT),
    required=True,
    help="Iterations.",
)
@click.option("-p", type=options.Checked(WorkerCount, click.INT), required=True, help="Workers.")
@click.option("--min-chunk", type=_size, metavar="M", help="A size, or `expert`.")
@click.option("--max-chunk", type=int, metavar="M")
@click.option(
    "--param",
    "words",
    multiple=True,
    metavar="KEY=VALUE",
    help="mu, sigma, h or alpha; or weights or slowdown, one for each worker, with commas.",
)
@options.as_json
def command(
    technique: str,
    n: int,
    p: int,
    min_chunk: int | str | None,
    max_chunk: int | None,
    words: tuple[str, ...],
    as_json: bool,
) -> None:
    """Print the sizes that TECHNIQUE hands out to workers who ask in turn."""
    given = dict(_parameter(word, p) for word in words)
    slowdown = given.get("slowdown") or [1 / each for each in given.get("weights", [1.0] * p)]
    chunks = round_robin(
        _make(technique, given, [1 / each for each in slowdown]),
        n,
        p,
        Limits.checked(min_chunk, max_chunk),
        lambda worker, start, stop: given.get("mu", 1.0) * slowdown[worker] * (stop - start),
        given.get("h", 0.0),
    )
    sizes = [chunk.stop - chunk.start for chunk in itertools.islice(chunks, MAX_CHUNKS + 1)]
    if len(sizes) > MAX_CHUNKS:
        raise InputError(f"that makes over {MAX_CHUNKS} chunks; raise --min-chunk")
    if as_json:
        options.print_json({"technique": technique, "n": n, "workers": p, "chunks": sizes})
    else:
        click.echo(" ".join(map(str, sizes)))


def _parameter(word: str, workers: int) -> tuple[str, Any]:
    key, _, text = word.partition("=")
    if key not in _PARAMETERS:
        keys = ", ".join(_PARAMETERS)
        raise InputError(f"--param {key}: unknown{suggest(key, _PARAMETERS)}; the keys are {keys}")
    count = workers if key in ("weights", "slowdown") else 1
    try:
        numbers = [float(each) for each in text.strip("[]").split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != count:
        wanted = "a number" if count == 1 else f"{count} numbers with commas between"
        raise InputError(f"--param {key}: {text!r} is not valid; it must be {wanted}")
    value = numbers if key in ("weights", "slowdown") else numbers[0]
    return key, check(f"--param {key}", _PARAMETERS[key], value)


def _make(name: str, given: dict[str, Any], speeds: list[float]) -> Technique:
    if missing := [key for key in _NEEDED.get(name, ()) if key not in given]:
        raise InputError(f"{name} needs " + " and ".join(f"--param {key}=VALUE" for key in missing))
    profile = Profile(**{key: given[key] for key in ("mu", "sigma", "h") if key in given})
    if name == "tap":
        return Tap(profile, given.get("alpha", 1.0))
    if name in ("fsc", "fac"):
        return Fsc(profile) if name == "fsc" else Fac(profile)
    return Wf(given.get("weights", speeds)) if name == "wf" else TECHNIQUES[name]()
