"""What all plots share: their style, their colours, and how they become pictures."""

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
MAX_LABEL = 32
INK, GREY = "#1f2933", "#8a939c"
# Paul Tol's, which the colour-blind can tell apart.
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
def our_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        # Of glyphs that only the browser needs, and of axes with a single value.
        warnings.simplefilter("ignore")
        yield


def panels(height_in: float, rows: int = 1, columns: int = 1, **options: Any) -> list[Any]:
    figure = Figure((WIDTH_IN, height_in))
    return list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def picture(axes: Any, title: str, caption: str) -> Picture:
    """Of the whole figure that holds `axes`."""
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(svg.getvalue(), title, caption)


def label(name: str) -> str:
    text = as_text(name)
    return text if len(text) <= MAX_LABEL else f"{text[: MAX_LABEL - 9]}…{text[-8:]}"


def colours(names: Iterable[str], fixed: Mapping[str, str]) -> dict[str, str]:
    listed = list(dict.fromkeys(names))
    taken = {fixed[name] for name in listed if name in fixed}
    free = itertools.cycle([each for each in PALETTE if each not in taken] or PALETTE)
    return {name: fixed.get(name) or next(free) for name in listed}


def legend(axes: Any, shades: Mapping[str, str]) -> None:
    """Beside the axes. The space keeps a name that starts with `_` from being dropped."""
    handles = [Patch(color=each) for each in shades.values()]
    names = [f" {label(each)}" for each in shades]
    style = {"handlelength": 1.0, "handletextpad": 0.3, "labelspacing": 0.3, "borderpad": 0}
    axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), **style)


def column(values: Sequence[float | None]) -> Field:
    """None becomes NaN, which a plot leaves out."""
    return np.array(values, dtype=float)
