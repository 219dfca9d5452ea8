"""Holds what all plots share: their style, colours and conversion to SVG."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from joulepace.common.schema import as_text
from joulepace.qtm.packets import Field
from joulepace.reports.page import Picture

WIDTH_IN = 10.3
MAX_LABEL_CHARS = 32
INK = "#1f2933"
GREY = "#8a939c"
# These are Paul Tol's colours, which the colour-blind can tell apart.
PALETTE = (
    *("#0077bb", "#ee7733", "#009988", "#cc3311", "#33bbee", "#ee3377", "#332288", "#999933"),
    *("#882255", "#117733", "#ddcc77", "#aa4499"),
)

_STYLE = {
    # Names come from outside, and may hold a `$`.
    "text.parse_math": False,
    # The browser then draws the text, in whatever script it is.
    "svg.fonttype": "none",
    "svg.hashsalt": "joulepace",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def report_style() -> Iterator[None]:
    """Draw in the reports' own style, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        # matplotlib warns of glyphs that only the browser needs, and of axes with a single value.
        warnings.simplefilter("ignore")
        yield


def panels(height_in: float, rows: int = 1, columns: int = 1, **options: Any) -> list[Any]:
    """Make a figure as wide as the page, and return its axes row by row."""
    figure = Figure((WIDTH_IN, height_in))
    return list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def to_picture(axes: Any, title: str, caption: str) -> Picture:
    """Render the whole figure that holds `axes`."""
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(svg.getvalue(), title, caption)


def short_label(name: str) -> str:
    """Return a name as printable text, with its middle cut out if it is too long for a plot."""
    text = as_text(name)
    return text if len(text) <= MAX_LABEL_CHARS else f"{text[: MAX_LABEL_CHARS - 9]}…{text[-8:]}"


def assign_colours(names: Iterable[str], fixed: Mapping[str, str]) -> dict[str, str]:
    """Give each name a colour: its own from `fixed`, or else the next free one of the palette."""
    unique_names = list(dict.fromkeys(names))
    taken = {fixed[name] for name in unique_names if name in fixed}
    free = itertools.cycle([colour for colour in PALETTE if colour not in taken] or PALETTE)
    return {name: fixed[name] if name in fixed else next(free) for name in unique_names}


def add_legend(axes: Any, colours: Mapping[str, str]) -> None:
    """Put a legend of the named colours beside the axes."""
    handles = [Patch(color=colour) for colour in colours.values()]
    # The space keeps matplotlib from dropping a name that starts with `_`.
    names = [f" {short_label(name)}" for name in colours]
    style = {"handlelength": 1.0, "handletextpad": 0.3, "labelspacing": 0.3, "borderpad": 0}
    axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), **style)


def as_array(values: Sequence[float | None]) -> Field:
    """Convert values to an array in which None is NaN, which a plot leaves out."""
    return np.array(values, dtype=float)
