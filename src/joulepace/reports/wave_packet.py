"""The section for a wave packet: its trajectories and its density."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from joulepace.reports import drawing
from joulepace.reports.drawing import PALETTE
from joulepace.reports.formats import Wave
from joulepace.reports.packet_samples import Packet
from joulepace.reports.page import Block, Heading
from joulepace.reports.units import counted

_DENSITY = "Density |ψ|²"


def section(wave: Wave, name: str) -> Iterator[Block]:
    packet = wave.packet
    figures = [f"mean x {wave.mean_x:.6g}, width {wave.width:.6g}"]
    if wave.mean_y is not None and wave.width_y is not None:
        figures.append(f"mean y {wave.mean_y:.6g}, width {wave.width_y:.6g}")
    if wave.transmission is not None:
        figures.append(f"transmission {wave.transmission:.6f}")
    yield Heading(f"Wave packet: {name}")
    yield (
        f"{counted(wave.particles, 'particle')}, {counted(wave.steps, 'step')} to "
        f"t = {packet.time:g}: {'; '.join(figures)}. Units are atomic."
    )
    is_plane = packet.y is not None
    *paths, density = drawing.panels(
        4.2 if is_plane else 3.3, 1, 1 + bool(packet.paths_x), sharex=is_plane, sharey=is_plane
    )
    (_plane_density if is_plane else _line_density)(density, packet)
    density.set_title(f"{_DENSITY} at t = {packet.time:g}")
    caption = "No trajectories were kept; for them, run with --trajectory-every STEPS."
    if paths:
        (_plane_paths if is_plane else _line_paths)(paths[0], packet)
        paths[0].set_title("Trajectories")
        caption = f"The paths of {len(packet.paths_x)} of the particles"
        caption += ", each with a dot at its end." if is_plane else "."
    title = "Trajectories and density" if paths else "Density"
    yield drawing.picture(density, title, caption)


def _line_paths(axes: Any, packet: Packet) -> None:
    axes.plot(packet.times, np.transpose(packet.paths_x), color=PALETTE[0], linewidth=0.7)
    axes.set(xlabel="t", ylabel="x")
    axes.margins(x=0)


def _line_density(axes: Any, packet: Packet) -> None:
    order = np.argsort(packet.x)
    x, density = np.array(packet.x)[order], np.array(packet.density)[order]
    axes.fill_between(x, density, color=PALETTE[0], alpha=0.2, linewidth=0)
    axes.plot(x, density, color=PALETTE[0])
    axes.set(xlabel="x", ylim=(0, None))


def _plane_paths(axes: Any, packet: Packet) -> None:
    x, y = np.transpose(packet.paths_x), np.transpose(packet.paths_y)
    axes.plot(x, y, color=PALETTE[0], linewidth=0.7)
    axes.plot(x[-1:].T, y[-1:].T, ".", color=PALETTE[0])
    axes.set(xlabel="x", ylabel="y", aspect="equal")


def _plane_density(axes: Any, packet: Packet) -> None:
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
