"""These sections compare policies that met the same load in a simulation, testbed or demo."""

from collections.abc import Iterator

from joulepace.reports import formats
from joulepace.reports.page import Block, Heading, Table
from joulepace.reports.policy_plots import PolicySummary, plot_history, plot_overview
from joulepace.reports.units import BASIS_TEXT, JOULES, SECONDS, amount, counted, figure, served
from joulepace.sim.score import Score
from joulepace.sim.series import Series

_ENERGY_NOTE = f"All energy is {BASIS_TEXT['modelled']}."
_BARS_NOTE = "A bar is for whole boards, and its dark part for their processors and memory."
_SCORE_HEADINGS = ("Target met", "Latency", "Served", "Whole boards", "Saving", "Rails", "Saving")


def simulation_section(run: formats.SimulationOutput, name: str) -> Iterator[Block]:
    """Yield the section for the output of `simulate`."""

    def share(result: formats.SimulatedPolicy, key: str) -> str:
        """Format one of a result's shares, with its 95% interval if there is one."""
        error = result.ci95.get(key)
        return figure(getattr(result, key), ".1%") + (f" ±{100 * error:.1f}" if error else "")

    yield Heading(f"Simulation: {name}")
    setting = (
        f"The workload {run.workload} on {counted(run.nodes, 'node')}, under the load {run.load}, "
        f"for {counted(run.intervals, 'interval')}. {_target_text(run.statistic, run.target_ms)}"
    )
    if run.event:
        setting += f" Halfway comes the event {run.event}."
    if run.parking:
        setting += f" The policy model may park nodes ({run.parking})."
    yield setting
    yield _savings_note(run.baseline)
    saving_key = "saving" if run.baseline == formats.FULL_SPEED else "saving_over_baseline"
    summaries = [
        PolicySummary(
            result.policy,
            result.energy_j,
            None if result.policy == run.baseline else getattr(result, saving_key),
            result.qsr,
            result.series,
            result.rail_energy_j,
            result.ci95.get("energy_j"),
            result.ci95.get("qsr"),
        )
        for result in run.results
    ]
    seeds = f"Means of {run.seeds} seeds, with 95% intervals." if run.seeds > 1 else "One seed."
    qsr_note = "QSR counts the busy intervals in which full speed met the target."
    caption = f"{seeds} {_BARS_NOTE} {qsr_note}"
    yield plot_overview(summaries, "Energy", _axis_label(run.baseline), caption)
    yield Table(
        [
            *("Policy", "Energy", f"Saving over {run.baseline}", "QSR", "Served", "J/request"),
            *("PNQ (1/W)", "PNR (1/J)", "Reward", "Switches"),
        ],
        [
            [
                result.policy,
                amount(result.energy_j, JOULES),
                "baseline" if result.policy == run.baseline else share(result, saving_key),
                share(result, "qsr"),
                "-" if result.requests is None else served(result.requests, result.failed),
                figure(result.energy_per_request_j, ".4f"),
                figure(result.pnq, ".4f"),
                figure(result.pnr, ".1e"),
                figure(result.reward, ".1f"),
                figure(result.switches),
            ]
            for result in run.results
        ],
    )
    yield plot_history(summaries, f"The run of seed {run.seed}.")


def testbed_section(run: formats.TestbedOutput, name: str) -> Iterator[Block]:
    """Yield the section for the output of `testbed`."""
    baseline = next((result for result in run.results if result.policy == run.baseline), None)
    yield Heading(f"Testbed: {name}")
    yield (
        f"The workload {run.workload} on {counted(run.nodes, 'mock board')} behind HAProxy, under "
        f"the load {run.load}, for {amount(run.seconds, SECONDS)} with each policy. "
        f"{_target_text(run.statistic, run.target_ms)} It is timed at the clients."
    )
    if baseline:
        yield _savings_note(baseline.policy)
    else:
        yield f"{_ENERGY_NOTE} No saving is given, as no governor of the kernel ran as a baseline."
    summaries = [
        _summarise(result.policy, result, baseline, result.series) for result in run.results
    ]
    yield plot_overview(
        summaries,
        "Energy",
        _axis_label(baseline.policy) if baseline else "All modelled",
        _BARS_NOTE,
    )
    rows = [[result.policy, "whole run", *_score_cells(result, baseline)] for result in run.results]
    baseline_last_third = baseline.last_third if baseline else None
    rows += [
        [result.policy, "last third", *_score_cells(result.last_third, baseline_last_third)]
        for result in run.results
    ]
    yield Table(["Policy", "Part", *_SCORE_HEADINGS], rows)
    yield plot_history(summaries, "The policies ran in turn, each from a blank state.")


def demo_section(run: formats.DemoGoverning, name: str) -> Iterator[Block]:
    """Yield the section for the service that the demo governs."""
    baseline = next((each.days[0] for each in run.results if each.policy == run.baseline), None)
    yield Heading(f"Governing a service: {name}")
    yield (
        "A real controller and real agents on mock boards govern a simulated site, through a few "
        f'short "days" of the same load. {_target_text("mean", run.target_ms)}'
    )
    yield _savings_note(run.baseline)
    summaries = [
        _summarise(result.policy, result.days[-1], baseline, result.series)
        for result in run.results
    ]
    last_day = "Energy and QSR are of each policy's last day."
    yield plot_overview(
        summaries, "Energy, last day", _axis_label(run.baseline), f"{last_day} {_BARS_NOTE}"
    )
    yield Table(
        ["Policy", "Day", *_SCORE_HEADINGS],
        [
            [result.policy, number, *_score_cells(day, baseline)]
            for result in run.results
            for number, day in enumerate(result.days, 1)
        ],
    )
    yield plot_history(summaries, "The policies ran in turn, each from a blank state.")


def _savings_note(baseline: str) -> str:
    aside = " (full speed)" if baseline == formats.FULL_SPEED else ""
    return (
        f"The baseline of every saving is “{baseline}”{aside} on the same load. "
        f"All energy, the baseline's too, is {BASIS_TEXT['modelled']}."
    )


def _axis_label(baseline: str) -> str:
    return f"Against “{baseline}”; all modelled"


def _target_text(statistic: str, target_ms: float) -> str:
    return f"The target is a {statistic} latency of up to {target_ms:g} ms."


def _saving(score: Score, baseline: Score | None, key: str) -> float | None:
    """Return the share of the baseline's energy `key` that was saved, if they can be compared."""
    if baseline is None or baseline is score or getattr(baseline, key) <= 0:
        return None
    return float(1 - getattr(score, key) / getattr(baseline, key))


def _summarise(policy: str, score: Score, baseline: Score | None, series: Series) -> PolicySummary:
    saving = _saving(score, baseline, "energy_j")
    return PolicySummary(policy, score.energy_j, saving, score.qsr, series, score.rail_energy_j)


def _score_cells(score: Score, baseline: Score | None) -> list[str]:
    return [
        figure(score.qsr, ".1%"),
        figure(score.latency_ms, unit=" ms"),
        served(score.requests, score.failed),
        amount(score.energy_j, JOULES),
        figure(_saving(score, baseline, "energy_j"), ".1%"),
        amount(score.rail_energy_j, JOULES),
        figure(_saving(score, baseline, "rail_energy_j"), ".1%"),
    ]
