"""The suite's plan can be replayed, and the short form in CI leaves no kind of fault out."""

import re

from chaos import faults, plan
from support import REPOSITORY


def planned(seed, count):
    return [fault for faults_of_round in plan.rounds(seed, count) for fault in faults_of_round]


def test_a_seed_gives_one_plan_whatever_the_count():
    assert len(planned(7, 500)) == 500
    assert planned(7, 500)[:45] == planned(7, 45) != planned(8, 45)


def test_the_short_form_has_every_kind_of_fault():
    script = (REPOSITORY / ".ci/run").read_text()
    seed, count = map(int, re.search(r"make chaos SEED=(\d+) FAULTS=(\d+)", script).groups())
    assert {fault.kind for fault in planned(seed, count)} == set(faults.KINDS)
