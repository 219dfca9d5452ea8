"""These tests run the frequency controller on arbitrary hardware, against a simple plant."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from joulepace.pool.energy.frequency_control import FrequencyController
from joulepace.pool.energy.objective import Objective
from joulepace.wire.node_info import CoreKind, Hardware, LentNode, Reading


class Plant:
    """Stands in for a pool and its boards, as the controller's `Actuator`.

    Work goes to whichever worker is free, and each kind of core is half as fast as the one before.
    """

    def __init__(self, objective, nodes, slots):
        self.controller = FrequencyController(objective, self)
        self.now_s = 0.0
        self._idle_workers = ()
        self.controller.on_nodes(nodes)
        self._nodes = {node.name: node for node in nodes}
        self._labels = [(node.name, slot) for node in nodes for slot in range(slots)]

    def worker_slots(self):
        return {label: label for label in self._labels}

    def on_new_freqs(self):
        pass

    def set_idle_workers(self, labels):
        self._idle_workers = labels

    def rescale(self, ratio_of):
        assert all(0 < ratio_of(label) < 1e6 for label in self._labels)

    def share_of_top(self, name, kind_index):
        kinds = self._nodes[name].hardware.kinds
        asked = self.controller.freqs_khz(self.now_s).get(name)
        return asked[kind_index] / max(kinds[kind_index].freqs_khz) if asked else 1.0

    def step(self, work_s):
        self.controller.begin_step(self.now_s)
        speeds = {}
        power_w = Counter()
        for name, slot in set(self._labels) - set(self._idle_workers):
            kind_index = (self._nodes[name].hardware.worker_kinds or [0] * 9)[slot]
            share = self.share_of_top(name, kind_index)
            speeds[name, slot] = share / 2**kind_index
            power_w[name] += share**3 / 3**kind_index
        seconds = work_s / sum(speeds.values())
        self.now_s += seconds + 0.1
        self.controller.on_call(100, seconds, dict.fromkeys(speeds, seconds), is_trial=False)
        for name, node in self._nodes.items():
            node_w = 0.5 + power_w[name] if node.basis else None
            reading = Reading(name, node_w, seconds + 0.1, leased=True)
            self.controller.on_reading(reading, self.now_s)
        self.controller.end_step(self.now_s - 0.1)
        return seconds


@st.composite
def racks(draw):
    """Draw some nodes of any hardware, and the number of workers on each."""
    slots = draw(st.integers(1, 4))
    nodes = []
    for number in range(draw(st.integers(1, 4))):
        freq_lists = draw(
            st.lists(st.lists(st.integers(1, 50), min_size=1, max_size=40), max_size=3)
        )
        kinds = tuple(
            CoreKind("kind", (kind_index,), 2, tuple(100_000 * multiple for multiple in multiples))
            for kind_index, multiples in enumerate(freq_lists)
        )
        worker_kinds = (
            tuple(draw(st.integers(0, len(kinds) - 1)) for _ in range(slots)) if kinds else ()
        )
        refusal = draw(st.sampled_from([None, None, "no"])) if kinds else "no"
        basis = draw(st.sampled_from(["measured", "measured", None]))
        nodes.append(LentNode(f"n{number}", "board", basis, Hardware(kinds, worker_kinds), refusal))
    return nodes, slots


@pytest.mark.slow
@settings(max_examples=25)
@given(racks(), st.sampled_from(["energy", "edp", "deadline"]), st.sampled_from([0.0, 1e-6, 0.5]))
def test_it_asks_only_for_what_is_offered_and_keeps_a_deadline(rack, objective, work_s):
    nodes, slots = rack
    deadline_s = 2 * Plant(Objective("energy"), nodes, slots).step(work_s) + 1e-9
    plant = Plant(
        Objective(objective, deadline_s if objective == "deadline" else None), nodes, slots
    )
    for _ in range(60):
        plant.step(work_s)
        asked = plant.controller.freqs_khz(plant.now_s)
        assert set(asked) == {node.name for node in nodes if not node.refusal}
        for node in nodes:
            pairs = zip(asked.get(node.name, ()), node.hardware.kinds, strict=not node.refusal)
            assert all(freq_khz in kind.freqs_khz for freq_khz, kind in pairs)
    assert plant.controller.late_steps <= 4


def test_unlike_boards_get_frequencies_of_their_own():
    def node(name, top_mhz):
        kind = CoreKind("all", (0,), 2, tuple(range(200_000, 1000 * top_mhz + 1, 100_000)))
        return LentNode(name, name, "measured", Hardware((kind,), (0, 0)))

    plant = Plant(Objective("energy"), [node("a", 1500), node("b", 3000)], 2)
    for _ in range(300):
        plant.step(4.0)
    shares = []
    for _ in range(100):
        plant.step(4.0)
        shares.append([plant.share_of_top(name, 0) for name in "ab"])
    # With 0.5 + 2 s³ watts at the speed s, joules are least at s = 0.5.
    assert all(0.4 <= sorted(column)[50] <= 0.6 for column in zip(*shares, strict=True))
