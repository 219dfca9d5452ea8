"""This section shows a wave packet's trajectories and its density."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from joulepace.qtm.accuracy import describe_accuracy
from joulepace.reports import drawing
from joulepace.reports.drawing import PALETTE
from joulepace.reports.formats import WaveSummary
from joulepace.reports.packet_samples import PacketSamples
from joulepace.reports.page import Block, Heading, Picture
from joulepace.reports.units import counted

_DENSITY = "Density |ψ|²"


def section(wave: WaveSummary, name: str) -> Iterator[Block]:
    """Yield the packet's statistics, and a plot of its density and any trajectories."""
    packet = wave.packet
    figures = [f"mean x {wave.mean_x:.6g}, width {wave.width:.6g}"]
    if wave.mean_y is not None and wave.width_y is not None:
        figures.append(f"mean y {wave.mean_y:.6g}, width {wave.width_y:.6g}")
    if wave.transmission is not None:
        figures.append(f"transmission {wave.transmission:.6f}")
    if wave.accuracy:
        figures.append(describe_accuracy(wave.accuracy))
    yield Heading(f"Wave packet: {name}")
    yield (
        f"{counted(wave.particles, 'particle')}, {counted(wave.steps, 'step')} to "
        f"t = {packet.time:g}: {'; '.join(figures)}. Units are atomic."
    )
    yield _plot_packet(packet)


def _plot_packet(packet: PacketSamples) -> Picture:
    is_2d = packet.y is not None
    columns = 2 if packet.paths_x else 1
    all_axes = drawing.panels(4.2 if is_2d else 3.3, 1, columns, sharex=is_2d, sharey=is_2d)
    density_axes = all_axes[-1]
    if is_2d:
        _draw_density_2d(density_axes, packet)
    else:
        _draw_density_1d(density_axes, packet)
    density_axes.set_title(f"{_DENSITY} at t = {packet.time:g}")
    if not packet.paths_x:
        caption = "No trajectories were kept; for them, run with --trajectory-every STEPS."
        return drawing.to_picture(density_axes, "Density", caption)

    path_axes = all_axes[0]
    caption = f"The paths of {len(packet.paths_x)} of the particles"
    if is_2d:
        _draw_paths_2d(path_axes, packet)
        caption += ", each with a dot at its end."
    else:
        _draw_paths_1d(path_axes, packet)
        caption += "."
    path_axes.set_title("Trajectories")
    return drawing.to_picture(density_axes, "Trajectories and density", caption)


def _draw_paths_1d(axes: Any, packet: PacketSamples) -> None:
    axes.plot(packet.times, np.transpose(packet.paths_x), color=PALETTE[0], linewidth=0.7)
    axes.set(xlabel="t", ylabel="x")
    axes.margins(x=0)


def _draw_density_1d(axes: Any, packet: PacketSamples) -> None:
    order = np.argsort(packet.x)
    x, density = np.array(packet.x)[order], np.array(packet.density)[order]
    axes.fill_between(x, density, color=PALETTE[0], alpha=0.2, linewidth=0)
    axes.plot(x, density, color=PALETTE[0])
    axes.set(xlabel="x", ylim=(0, None))


def _draw_paths_2d(axes: Any, packet: PacketSamples) -> None:
    x, y = np.transpose(packet.paths_x), np.transpose(packet.paths_y)
    axes.plot(x, y, color=PALETTE[0], linewidth=0.7)
    axes.plot(x[-1:].T, y[-1:].T, ".", color=PALETTE[0])
    axes.set(xlabel="x", ylabel="y", aspect="equal")


def _draw_density_2d(axes: Any, packet: PacketSamples) -> None:
    shading = None
    # Too few particles, or all in one line, make no triangles.
    with contextlib.suppress(ValueError, RuntimeError):
        shading = axes.tricontourf(packet.x, packet.y, packet.density, levels=12, cmap="viridis")
    if shading is None:
        shading = axes.scatter(packet.x, packet.y, c=packet.density, s=8, cmap="viridis")
    axes.figure.colorbar(shading, ax=axes, shrink=0.75)
    axes.use_sticky_edges = False
    axes.autoscale()
    axes.set(xlabel="x", ylabel="y", aspect="equal")
