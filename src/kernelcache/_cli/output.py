"""What commands print. Names and arguments are anyone's text, and stay text."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Iterable, Sequence

import click

from kernelcache._reports.failure import Failure
from kernelcache._reports.terminal import console, lenient, note, progress
from kernelcache._reports.words import amount, counted, cut, duration, moment, printable, size

# Commands need only this module to print.
__all__ = [
    "Failure",
    "amount",
    "counted",
    "cut",
    "duration",
    "moment",
    "note",
    "printable",
    "progress",
    "size",
]

# A cell's text, or its text and a rich style.
Cell = str | tuple[str, str]

# rich lays out about a thousand rows a second, and nobody reads more on a screen.
_MAX_RICH_ROWS = 500
# One long cell must not pad every other row of a pipe.
_MAX_PADDING = 60
# Longer cells wrap first, so that a key can be copied whole.
_MAX_UNBROKEN = 20
_LEXERS = {"ttgir": "llvm", "mlir": "llvm", "sass": "ptx", "amdgcn": "amdgpu"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _text(cell: Cell) -> str:
    return printable(cell if isinstance(cell, str) else cell[0])


def _style(cell: Cell) -> str:
    return "" if isinstance(cell, str) else cell[1]


def line(*cells: Cell) -> None:
    if sys.stdout.isatty():
        from rich.text import Text

        text = Text.assemble(*((_text(cell), _style(cell)) for cell in cells))
        console(sys.stdout).print(text, soft_wrap=True)
    else:
        click.echo("".join(map(_text, cells)), lenient(sys.stdout))


def heading(text: str) -> None:
    line()
    line((text, "bold"))


def code(text: str, language: str) -> None:
    """Highlighted at a terminal. `language` is the suffix of a file that would hold it."""
    rows = ("\t".join(map(printable, row.split("\t"))) for row in text.rstrip("\n").split("\n"))
    text = "".join(f"{row}\n" for row in rows)
    if sys.stdout.isatty() and console(sys.stdout).color_system:
        import pygments
        from pygments.formatters import terminal
        from pygments.lexers import get_lexer_by_name
        from pygments.token import Error

        # MLIR and SASS have no lexer. What the nearest one does not know is no error.
        colours = {**terminal.TERMINAL_COLORS, Error: ("", "")}
        lexer = get_lexer_by_name(_LEXERS.get(language, language), stripnl=False)
        text = pygments.highlight(text, lexer, terminal.TerminalFormatter(colorscheme=colours))
    click.echo(text, lenient(sys.stdout), nl=False)


def table(
    titles: Sequence[str], rows: Sequence[Sequence[Cell]], *, right: Collection[int] = ()
) -> None:
    """In a pipe each row is one line, uncut. `right` numbers the columns of figures."""
    if not rows:
        return
    if sys.stdout.isatty() and len(rows) <= _MAX_RICH_ROWS:
        _rich_table(titles, rows, right)
        return
    texts = [list(map(_text, row)) for row in ([titles, *rows] if titles else rows)]
    widths = [min(max(map(len, column)), _MAX_PADDING) for column in zip(*texts, strict=True)]
    layout = "  ".join(f"{{:{'>' if i in right else '<'}{n or 1}}}" for i, n in enumerate(widths))
    lenient(sys.stdout).writelines(layout.format(*row).rstrip() + "\n" for row in texts)
    sys.stdout.flush()


def _rich_table(
    titles: Sequence[str], rows: Sequence[Sequence[Cell]], right: Collection[int]
) -> None:
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=bool(titles), header_style="dim")
    screen = console(sys.stdout)
    is_roomy = screen.width >= 80
    for index in range(len(rows[0])):
        title = titles[index] if titles else ""
        grid.add_column(
            title,
            justify="right" if index in right else "left",
            overflow="fold",
            no_wrap=all(len(_text(row[index])) <= _MAX_UNBROKEN for row in rows) and is_roomy,
        )
    for row in rows:
        grid.add_row(*(Text(_text(cell), _style(cell)) for cell in row))
    screen.print(grid)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_json_list(items: Iterable[object]) -> None:
    """An item a line, so that a long list is never held as text."""
    separator = "["
    for item in items:
        sys.stdout.write(f"{separator}\n  {json.dumps(item)}")
        separator = ","
    click.echo("[]" if separator == "[" else "\n]")
