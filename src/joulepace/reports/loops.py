"""The sections for the loops of runs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from joulepace.cli.display import technique_shares
from joulepace.reports import loop_plots
from joulepace.reports.formats import Loop, Loops
from joulepace.reports.loop_plots import Cost
from joulepace.reports.page import Block, Heading, Table
from joulepace.reports.units import JOULES, ORIGIN, SECONDS, amount, counted

# Of each run, those that took the longest.
MAX_PLOTTED = 8
MAX_LISTED = 200


def section(run: Loops, name: str) -> Iterator[Block]:
    loops = _by_name(run)
    yield Heading(f"Loops: {name}")
    if not loops:
        yield "No loop was called."
        return
    longest = sorted(loops, key=lambda each: -loops[each].seconds)
    listed = {key: loop for key, loop in loops.items() if key in longest[:MAX_LISTED]}
    plotted = {key: loop for key, loop in listed.items() if key in longest[:MAX_PLOTTED]}
    headings = ["Loop", "Schedule", "Workers", "Calls", "Time", "Chunks a call", "Imbalance"]
    yield Table(
        [*headings, "Most used techniques"],
        [
            [
                *(key, loop.schedule, f"{_workers(loop):g}", f"{loop.calls:,}"),
                *(amount(loop.seconds, SECONDS), f"{loop.chunks / loop.calls:,.1f}"),
                *(f"{loop.imbalance:.0%}", technique_shares(_uses(loop), loop.calls)),
            ]
            for key, loop in listed.items()
        ],
    )
    if left_out := run.forgotten_loops + len(loops) - len(listed):
        yield f"The table leaves out {counted(left_out, 'shorter loop')}."
    yield from _energy(run, plotted)
    for key, loop in plotted.items():
        yield Heading(key, 3)
        yield loop_plots.course(loop)
        if loop.history.timelines:
            yield loop_plots.timelines(loop)
    if len(plotted) < len(loops):
        yield f"Only the {MAX_PLOTTED} loops that took the longest are plotted."


def cost_section(runs: Sequence[Loops]) -> Iterator[Block]:
    points = [
        Cost(
            key,
            f"{loop.schedule}, n = {loop.history.iterations / loop.calls:,.0f}",
            _workers(loop),
            loop.history.cost_s / loop.calls,
        )
        for run in runs
        for key, loop in _by_name(run).items()
    ]
    if not points:
        return
    caption = (
        "Cost is the number of workers times the mean time of a call, learning included. A flat "
        "line is perfect scaling. Each dot is a run."
    )
    if len({each.workers for each in points}) == 1:
        caption += " For more dots, give one SOURCE for each number of workers."
    yield Heading("Cost against P")
    yield loop_plots.costs(points, caption)


def _energy(run: Loops, plotted: dict[str, Loop]) -> Iterator[Block]:
    note = f" Note: {'; '.join(run.problems)}." if run.problems else ""
    if not (known := [each for each in run.nodes if each.energy_j is not None and each.basis]):
        yield f"Energy is unknown.{note}"
        return
    origin = ORIGIN["modelled" if any(each.basis == "modelled" for each in known) else "measured"]
    yield (
        f"Energy is that of whole nodes, whatever else ran there, and is {origin}. There is no "
        f"baseline, so no saving is given.{note}"
    )
    if any(node.energy_j is not None for loop in plotted.values() for node in loop.nodes):
        yield loop_plots.joules(plotted, "A loop pays for its share in time of each reading.")
    columns = [{node.name: node.energy_j for node in each.nodes} for each in plotted.values()]
    rows = [
        [node.name, node.basis or "unknown", amount(node.energy_j, JOULES)]
        + [amount(column.get(node.name), JOULES) for column in columns]
        for node in run.nodes
    ]
    if len(rows) > 1:
        totals = [amount(each.energy_j, JOULES) for each in (run, *plotted.values())]
        rows.append(["All nodes", run.basis or "unknown", *totals])
    yield Table(["Node", "Basis", "Whole run", *(f"In {key}" for key in plotted)], rows)


def _by_name(run: Loops) -> dict[str, Loop]:
    """Those that were called. A name that comes again gets a number."""
    seen: Counter[str] = Counter()
    loops = {}
    for loop in run.loops:
        seen[loop.name] += 1
        if loop.calls > 0 and loop.history.calls:
            loops[loop.name + f" #{seen[loop.name]}" * (seen[loop.name] > 1)] = loop
    return loops


def _workers(loop: Loop) -> float:
    """A mean over time, where workers came and went."""
    return round(loop.history.cost_s / loop.seconds, 1) if loop.seconds > 0 else 1.0


def _uses(loop: Loop) -> dict[str, int]:
    return {name: totals[-1] for name, totals in loop.history.techniques.items()}
