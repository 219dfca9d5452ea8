"""Defines what a service or a program may ask of a node, and merges several such requests."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from joulepace.controller.node import Node
from joulepace.wire.speed_rule import SpeedRule


class NodeRequest(NamedTuple):
    """A request says what a service or a program would like a node to do."""

    # One frequency for each cluster. None leaves the node to its own governor.
    freqs_khz: tuple[int, ...] | None
    report_s: float
    # A node that can, follows this rule instead, within these frequencies if any are given.
    rule: SpeedRule | None = None
    rule_freqs_khz: tuple[int, ...] | None = None
    # The service has parked the node, and sends it nothing.
    is_parked: bool = False
    # The service misses its target at full speed, so batch work must make way.
    is_strained: bool = False


def merge(requests: Sequence[NodeRequest], node: Node) -> NodeRequest:
    """Return a request under which the node is never slower than under any one of these.

    If one of them asks for the node's own governor, that is granted, since a service does so
    exactly when it cannot say what it needs.
    """
    if len(requests) == 1:
        return requests[0]
    report_s = min(request.report_s for request in requests)
    active = [request for request in requests if not request.is_parked] or requests
    asked_khz = [request.freqs_khz for request in active if request.freqs_khz]
    merged = NodeRequest(
        None,
        report_s,
        is_parked=all(request.is_parked for request in requests),
        is_strained=any(request.is_strained for request in requests),
    )
    if len(asked_khz) < len(active):
        return merged
    merged = merged._replace(freqs_khz=tuple(map(max, zip(*asked_khz, strict=True))))
    rules = [request.rule for request in active if request.rule]
    if not rules:
        return merged
    rule = functools.reduce(_faster_of, rules)
    for request in active:
        if request.freqs_khz and not request.rule:
            pairs = zip(request.freqs_khz, node.clusters, strict=True)
            rule = _at_least(rule, max(khz for khz, cluster in pairs if cluster.actions_khz))
    allowed = [request.rule_freqs_khz for request in active]
    allowed_khz = {khz for each in allowed for khz in each or ()} if all(allowed) else ()
    return merged._replace(rule=rule, rule_freqs_khz=tuple(sorted(allowed_khz)) or None)


def _faster_of(one: SpeedRule, other: SpeedRule) -> SpeedRule:
    """Return a rule that starts from the higher floor, and is nowhere below either."""
    floor_khz = max(one.floor_khz, other.floor_khz)
    ceiling_khz = max(one.ceiling_khz, other.ceiling_khz)
    rising = [rule for rule in (one, other) if rule.khz_per_task and rule.ceiling_khz > floor_khz]
    knee_tasks = min((_tasks_at(rule, floor_khz) for rule in rising), default=0.0)
    top_tasks = min((_tasks_at(rule, rule.ceiling_khz) for rule in rising), default=0.0)
    return SpeedRule(
        floor_khz=floor_khz,
        ceiling_khz=ceiling_khz,
        idle_khz=max(one.idle_khz, other.idle_khz),
        knee_tasks=knee_tasks,
        khz_per_task=(ceiling_khz - floor_khz) / max(top_tasks - knee_tasks, 0.1),
        period_s=min(one.period_s, other.period_s),
        background_tasks=min(one.background_tasks, other.background_tasks),
        rise_share=max(one.rise_share, other.rise_share),
        fall_share=min(one.fall_share, other.fall_share),
    )


def _tasks_at(rule: SpeedRule, freq_khz: int) -> float:
    """Return the number of tasks at which a rule reaches a frequency."""
    return min(rule.knee_tasks + (freq_khz - rule.floor_khz) / rule.khz_per_task, 1e6)


def _at_least(rule: SpeedRule, freq_khz: int) -> SpeedRule:
    return dataclasses.replace(
        rule,
        floor_khz=max(rule.floor_khz, freq_khz),
        ceiling_khz=max(rule.ceiling_khz, freq_khz),
        idle_khz=max(rule.idle_khz, freq_khz),
    )
