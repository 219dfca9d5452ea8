"""Puts the sections of some sources together, and writes the page."""

import importlib.metadata
from collections.abc import Iterator, Sequence
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.common.files import replace_file
from joulepace.reports import formats, loops, page, services
from joulepace.reports import loop_profiles as lessons
from joulepace.reports import policy_comparison as trials
from joulepace.reports import wave_packet as waves
from joulepace.reports.drawing import our_style
from joulepace.reports.inputs import Source
from joulepace.reports.state_file import State


def write_report(sources: Sequence[Source], path: Path) -> None:
    with our_style():
        blocks = list(_blocks(sources))
    names = ", ".join(each.name for each in sources)
    text = page.render(blocks, f"By joulepace {importlib.metadata.version('joulepace')}: {names}")
    try:
        replace_file(path.resolve(), lambda file: file.write(text.encode()))
    except OSError as error:
        raise JoulepaceError(f"{path}: cannot be written: {error.strerror}") from None


def _blocks(sources: Sequence[Source]) -> Iterator[page.Block]:
    runs: list[tuple[formats.Loops, str]] = []
    compared: list[formats.Loops] = []
    packets: list[formats.Wave] = []
    for source in sources:
        content, name = source.content, source.name
        if isinstance(content, formats.Demo):
            yield from trials.demo(content.govern, name)
            compared.append(content.qtm_serial)
            content = content.qtm
        if isinstance(content, formats.Simulation):
            yield from trials.simulation(content, name)
        if isinstance(content, formats.Testbed):
            yield from trials.testbed(content, name)
        if isinstance(content, State):
            yield from services.sections(content, name)
            content = formats.Lessons(content.lessons)
        if isinstance(content, formats.Lessons) and content.loops:
            yield from lessons.section(content.loops, name)
        # One case gives the same bits on any number of workers.
        if isinstance(content, formats.Wave) and all(
            each.packet != content.packet for each in packets
        ):
            packets.append(content)
            yield from waves.section(content, name)
        if isinstance(content, formats.Loops):
            runs.append((content, name))
    yield from loops.cost_section([*compared, *(run for run, _ in runs)])
    for run, name in runs:
        yield from loops.section(run, name)
