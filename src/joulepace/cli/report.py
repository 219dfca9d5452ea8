"""`joulepace report`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import click

from joulepace.cli import options
from joulepace.cli.display import say
from joulepace.common.schema import as_text
from joulepace.reports.inputs import Source, read_source
from joulepace.reports.output import check_output

OUTPUT = click.Path(path_type=Path, readable=False)


@click.command("report")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("-o", "--out", type=OUTPUT, metavar="FILE.html", required=True, help="What to write.")
@options.as_json
def command(sources: tuple[str, ...], out: Path, as_json: bool) -> None:
    """Plot stored state or saved results in one HTML file.

    A SOURCE is a controller's or a pool's state file, the --json output of simulate, testbed, demo
    or qtm (- for standard input), a file from qtm --out, or one from pool.save_stats(). Runs of the
    same loops on different numbers of workers give their cost against P.
    """
    paths = {
        "standard input" if each == "-" else each: Path("/dev/stdin" if each == "-" else each)
        for each in sources
    }
    check_output(out, list(paths.values()))
    read = [read_source(path, name) for name, path in paths.items()]
    write(read, out)
    if as_json:
        told = [{"name": each.name, "kind": each.kind} for each in read]
        options.print_json({"report": str(out.absolute()), "sources": told})
    else:
        say(f"Wrote {as_text(out)}")


def write(sources: Sequence[Source], out: Path) -> None:
    # It tells of its font cache.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    # Only now, since matplotlib is slow to load and `--help` imports every command.
    from joulepace.reports.writer import write_report

    write_report(sources, out)
