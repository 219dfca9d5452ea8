"""Implements `joulepace chunks`, which prints the chunk sizes of a technique."""

import itertools
from typing import Annotated, Any

import click

from joulepace.cli import options
from joulepace.common.errors import InputError
from joulepace.common.schema import OneOf, whole
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.preview import round_robin
from joulepace.pool.scheduling.schedule import (
    STATISTICS_KEYS,
    NonNegativeParameter,
    PerWorkerParameter,
    PositiveParameter,
    Schedule,
    read_parameters,
)
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.wire.pool_messages import WorkerCount

MAX_CHUNKS = 1_000_000
_PARAMETERS: dict[str, Any] = {
    "mu": PositiveParameter,
    "sigma": NonNegativeParameter,
    "h": NonNegativeParameter,
    "alpha": NonNegativeParameter,
    "weights": PerWorkerParameter,
    "slowdown": PerWorkerParameter,
}


def _number_or_word(value: str) -> int | str:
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
@click.option("--min-chunk", type=_number_or_word, metavar="M", help="A size, or `expert`.")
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
    given = read_parameters(words, _PARAMETERS, "--param")
    for key in ("weights", "slowdown"):
        if key in given and len(given[key]) != p:
            raise InputError(f"--param {key}: it must be {p} numbers with commas between")
    # A pool would measure these, and here nothing runs.
    needed = STATISTICS_KEYS.get(technique, ())
    if missing := [f"--param {key}=VALUE" for key in needed if key not in given]:
        raise InputError(f"{technique} needs {' and '.join(missing)}")
    slowdown = given.get("slowdown") or [1 / speed for speed in given.get("weights", [1.0] * p)]
    speeds = [1 / factor for factor in slowdown]
    chunks = round_robin(
        Schedule(technique, {"weights": speeds, **given}).technique(),
        n,
        p,
        ChunkLimits.checked(min_chunk, max_chunk),
        lambda rank, start, stop: given.get("mu", 1.0) * slowdown[rank] * (stop - start),
        given.get("h", 0.0),
    )
    sizes = [chunk.size for chunk in itertools.islice(chunks, MAX_CHUNKS + 1)]
    if len(sizes) > MAX_CHUNKS:
        raise InputError(f"that makes over {MAX_CHUNKS} chunks; raise --min-chunk")
    if as_json:
        options.print_json({"technique": technique, "n": n, "workers": p, "chunks": sizes})
    else:
        click.echo(" ".join(map(str, sizes)))
