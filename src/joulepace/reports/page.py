"""Turns a report's blocks into HTML. It escapes all text, so none is ever markup."""

import base64
import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from joulepace.common.schema import as_text

# A cell of up to so many characters stays on one line.
SHORT_CELL_CHARS = 20

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>joulepace report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: white;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem; margin-bottom: 0 }
h2 { font-size: 1.3rem; margin: 2.5rem 0 .5rem; border-bottom: 1px solid #d5dae0 }
h3 { font-size: 1.05rem; margin: 1.8rem 0 .4rem }
p { margin: .5rem 0 }
ul { padding-left: 1.2rem }
a { color: #0069a8 }
figure { margin: 1.4rem 0; break-inside: avoid }
img { max-width: 100%; height: auto }
figcaption, footer { color: #52606d; font-size: .87rem }
footer { margin-top: 3rem }
div { overflow-x: auto; margin: 1rem 0 }
table { font-size: .93rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25rem .9rem .25rem 0; text-align: left; border-bottom: 1px solid #e4e7eb }
td:not(.long) { white-space: nowrap }
th { font-size: .87rem; color: #52606d; vertical-align: bottom }
</style>
<h1>joulepace report</h1>
"""


@dataclass(frozen=True)
class Heading:
    """A heading starts a section. Those of level 2 are listed in the contents."""

    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    """A table's cells are shown as `str` gives them."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Picture:
    """This is a plot, as SVG, with its caption."""

    svg: bytes
    # The title is the alternative text, for those who cannot see the picture.
    title: str
    caption: str


# A string is a paragraph.
Block = str | Heading | Table | Picture


def render(blocks: Sequence[Block], footer: str) -> str:
    """Return the whole page, which needs no other file."""
    links = [
        f'<li><a href="#at-{index}">{_escaped(block.text)}</a></li>'
        for index, block in enumerate(blocks)
        if isinstance(block, Heading) and block.level == 2
    ]
    contents = ["<nav><ul>", *links, "</ul></nav>"] if len(links) > 2 else []
    body = [_block_html(index, block) for index, block in enumerate(blocks)]
    return _HEAD + "\n".join([*contents, *body, _tag("footer", footer), "</html>\n"])


def _block_html(index: int, block: Block) -> str:
    if isinstance(block, str):
        return _tag("p", block)
    if isinstance(block, Heading):
        return f'<h{block.level} id="at-{index}">{_escaped(block.text)}</h{block.level}>'
    if isinstance(block, Table):
        rows = [_row("th", block.headings), *(_row("td", row) for row in block.rows)]
        return "\n".join(["<div><table>", *rows, "</table></div>"])
    # As an image, it can run no script, and its ids cannot clash with those of another.
    address = f"data:image/svg+xml;base64,{base64.b64encode(block.svg).decode()}"
    image = f'<img alt="{_escaped(block.title)}" src="{address}">'
    return f"<figure>{image}\n{_tag('figcaption', block.caption)}</figure>"


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(_cell(tag, str(cell)) for cell in cells)}</tr>"


def _cell(tag: str, text: str) -> str:
    opening = f"{tag} class=long" if len(text) > SHORT_CELL_CHARS else tag
    return f"<{opening}>{_escaped(text)}</{tag}>"


def _tag(tag: str, text: object) -> str:
    return f"<{tag}>{_escaped(text)}</{tag}>"


def _escaped(text: object) -> str:
    return html.escape(as_text(text))
