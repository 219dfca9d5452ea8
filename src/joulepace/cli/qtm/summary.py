"""What `joulepace qtm` reports of a run, as data and for people."""

import dataclasses
from typing import Any

from joulepace.cli.display import figure, say, table, technique_shares
from joulepace.pool.energy.objective import Objective
from joulepace.pool.pool import Pool, recorded_loops
from joulepace.qtm.result import Result
from joulepace.reports.formats import heading
from joulepace.reports.packet_samples import thin

_FIGURES = (
    *("steps", "time", "mean_x", "width", "mean_y", "width_y", "transmission", "seconds"),
    *("energy_j", "basis", "late_steps", "problems"),
)


def summary(result: Result, goal: Objective, pool: Pool) -> dict[str, Any]:
    """The pool has run this case alone."""
    packet = thin(
        result.time, result.x, result.density, result.trajectories, result.trajectory_times
    )
    return {
        **heading("qtm"),
        "particles": len(result.x),
        **{name: getattr(result, name) for name in _FIGURES},
        **goal._asdict(),
        "nodes": [dataclasses.asdict(each) for each in result.nodes],
        **recorded_loops(pool),
        "packet": vars(packet),
    }


def show(told: dict[str, Any]) -> None:
    lines = ["{particles} particles, {steps} steps to t = {time:g}, in {seconds:.2f} s"]
    beyond = "" if told["transmission"] is None else ", transmission {transmission:.6f}"
    lines.append("mean x {mean_x:.6f}, width {width:.6f}" + beyond)
    if told["mean_y"] is not None:
        lines.append("mean y {mean_y:.6f}, width {width_y:.6f}")
    if told["deadline_s"]:
        lines.append("{late_steps} of the steps took over {deadline_s:g} s")
    lines.append("energy unknown" if told["energy_j"] is None else "{energy_j:.1f} J, {basis}")
    say("\n".join(lines).format_map(told))
    for problem in told["problems"]:
        say(f"  {problem}")
    say()
    table(
        ["Loop", "Seconds", "Joules", "Imbalance", "Most used techniques"],
        (
            [
                loop["name"],
                f"{loop['seconds']:.2f}",
                figure(loop["energy_j"], ".1f"),
                f"{loop['imbalance']:.0%}",
                technique_shares(loop["techniques"], loop["calls"]),
            ]
            for loop in told["loops"]
        ),
    )
    if len(told["nodes"]) > 1:
        _nodes_table(told)


def _nodes_table(told: dict[str, Any]) -> None:
    columns = [
        {node["name"]: node["energy_j"] for node in each["nodes"]}
        for each in (told, *told["loops"])
    ]
    table(
        ["Node", "Basis", "Joules", *(f"in {loop['name']}" for loop in told["loops"])],
        (
            [
                node["name"],
                node["basis"] or "unknown",
                *(figure(column.get(node["name"]), ".1f") for column in columns),
            ]
            for node in told["nodes"]
        ),
    )
