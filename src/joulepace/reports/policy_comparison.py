"""The sections for policies that have met the same load: simulation, testbed and demo."""

from collections.abc import Iterator

from joulepace.cli.display import figure
from joulepace.reports import formats
from joulepace.reports.page import Block, Heading, Table
from joulepace.reports.policy_plots import Entrant, course, overview
from joulepace.reports.units import JOULES, ORIGIN, SECONDS, amount, counted
from joulepace.sim.score import Score
from joulepace.sim.series import Series

BASELINE = "performance"

_ENERGY = f"All energy is {ORIGIN['modelled']}."
_SAVINGS = (
    f"The baseline of every saving is the policy “{BASELINE}” (full speed) on the same load. "
    f"All energy, the baseline's too, is {ORIGIN['modelled']}."
)
_AXIS = f"Against “{BASELINE}”; all modelled"
_BARS = "A bar is for whole boards, and its dark part for their processors and memory."
_SCORES = ("Target met", "Latency", "Requests", "Whole boards", "Saving", "Rails", "Saving")


def simulation(run: formats.Simulation, name: str) -> Iterator[Block]:
    def share(result: formats.Simulated, key: str) -> str:
        error = result.ci95.get(key)
        return figure(getattr(result, key), ".1%") + (f" ±{100 * error:.1f}" if error else "")

    yield Heading(f"Simulation: {name}")
    yield (
        f"The workload {run.workload} on {counted(run.nodes, 'node')}, under the load {run.load}, "
        f"for {counted(run.intervals, 'interval')}. {_target(run.statistic, run.target_ms)}"
        + (f" Halfway comes the event {run.event}." if run.event else "")
        + (f" The policy model may park nodes ({run.parking})." if run.parking else "")
    )
    yield _SAVINGS
    entrants = [
        Entrant(
            each.policy,
            each.energy_j,
            None if each.policy == BASELINE else each.saving,
            each.qsr,
            each.series,
            each.rail_energy_j,
            each.ci95.get("energy_j"),
            each.ci95.get("qsr"),
        )
        for each in run.results
    ]
    seeds = f"Means of {run.seeds} seeds, with 95% intervals." if run.seeds > 1 else "One seed."
    judged = "QSR counts the busy intervals in which full speed met the target."
    yield overview(entrants, "Energy", _AXIS, f"{seeds} {_BARS} {judged}")
    yield Table(
        ["Policy", "Energy", "Saving", "QSR", "PNQ (1/W)", "PNR (1/J)", "Reward", "Switches"],
        [
            [
                *(each.policy, amount(each.energy_j, JOULES)),
                *(share(each, "saving"), share(each, "qsr")),
                *(figure(each.pnq, ".4f"), figure(each.pnr, ".1e")),
                *(figure(each.reward, ".1f"), figure(each.switches)),
            ]
            for each in run.results
        ],
    )
    yield course(entrants, f"The run of seed {run.seed}.")


def testbed(run: formats.Testbed, name: str) -> Iterator[Block]:
    full = next((each for each in run.results if each.policy == BASELINE), None)
    yield Heading(f"Testbed: {name}")
    yield (
        f"The workload {run.workload} on {counted(run.nodes, 'mock board')} behind HAProxy, under "
        f"the load {run.load}, for {amount(run.seconds, SECONDS)} with each policy. "
        f"{_target(run.statistic, run.target_ms)} It is timed at the clients."
    )
    yield _SAVINGS if full else f"{_ENERGY} No saving is given, as “{BASELINE}” did not run."
    entrants = [_entrant(each.policy, each, full, each.series) for each in run.results]
    yield overview(entrants, "Energy", _AXIS if full else "All modelled", _BARS)
    rows = [[each.policy, "whole run", *_scores(each, full)] for each in run.results]
    rows += [
        [each.policy, "last third", *_scores(each.last_third, full and full.last_third)]
        for each in run.results
    ]
    yield Table(["Policy", "Part", *_SCORES], rows)
    yield course(entrants, "The policies ran in turn, each from a blank state.")


def demo(run: formats.Governing, name: str) -> Iterator[Block]:
    full = next((each.days[0] for each in run.results if each.policy == BASELINE), None)
    yield Heading(f"Governing a service: {name}")
    yield (
        "A real controller and real agents on mock boards govern a simulated site, through a few "
        f'short "days" of the same load. {_target("mean", run.target_ms)}'
    )
    yield _SAVINGS
    entrants = [_entrant(each.policy, each.days[-1], full, each.series) for each in run.results]
    last_day = "Energy and QSR are of each policy's last day."
    yield overview(entrants, "Energy, last day", _AXIS, f"{last_day} {_BARS}")
    yield Table(
        ["Policy", "Day", *_SCORES],
        [
            [each.policy, number, *_scores(day, full)]
            for each in run.results
            for number, day in enumerate(each.days, 1)
        ],
    )
    yield course(entrants, "The policies ran in turn, each from a blank state.")


def _target(statistic: str, target_ms: float) -> str:
    return f"The target is a {statistic} latency of up to {target_ms:g} ms."


def _saving(own: Score, full: Score | None, key: str) -> float | None:
    if full is None or full is own or getattr(full, key) <= 0:
        return None
    return float(1 - getattr(own, key) / getattr(full, key))


def _entrant(policy: str, own: Score, full: Score | None, series: Series) -> Entrant:
    saving = _saving(own, full, "energy_j")
    return Entrant(policy, own.energy_j, saving, own.qsr, series, own.rail_energy_j)


def _scores(own: Score, full: Score | None) -> list[str]:
    return [
        figure(own.qsr, ".1%"),
        figure(own.latency_ms, unit=" ms"),
        f"{own.requests:,}" + (f" ({own.failed:,} failed)" if own.failed else ""),
        amount(own.energy_j, JOULES),
        figure(_saving(own, full, "energy_j"), ".1%"),
        amount(own.rail_energy_j, JOULES),
        figure(_saving(own, full, "rail_energy_j"), ".1%"),
    ]
