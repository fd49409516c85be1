"""What commands print. Names and arguments are anyone's text, and stay text."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO, TypeVar

import click

if TYPE_CHECKING:
    from rich.console import Console

_T = TypeVar("_T")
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


def printable(text: str) -> str:
    """Spells out escape codes, line breaks and marks that reorder text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Failure(click.ClickException):
    """Ends the command with status 1. Each argument is a line."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(map(printable, lines)))


def _lenient(stream: TextIO) -> TextIO:
    if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
        stream.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    return stream


def _console(stream: TextIO) -> Console:
    from rich.console import Console

    return Console(
        file=_lenient(stream),
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def _text(cell: Cell) -> str:
    return printable(cell if isinstance(cell, str) else cell[0])


def _style(cell: Cell) -> str:
    return "" if isinstance(cell, str) else cell[1]


def line(*cells: Cell) -> None:
    if sys.stdout.isatty():
        from rich.text import Text

        text = Text.assemble(*((_text(cell), _style(cell)) for cell in cells))
        _console(sys.stdout).print(text, soft_wrap=True)
    else:
        click.echo("".join(map(_text, cells)), _lenient(sys.stdout))


def heading(text: str) -> None:
    line()
    line((text, "bold"))


def note(text: str) -> None:
    """On stderr, so that a pipe gets only what was asked for."""
    if text:
        click.echo(printable(text), _lenient(sys.stderr))


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def code(text: str, language: str) -> None:
    """Highlighted at a terminal. `language` is the suffix of a file that would hold it."""
    rows = ("\t".join(map(printable, row.split("\t"))) for row in text.rstrip("\n").split("\n"))
    text = "".join(f"{row}\n" for row in rows)
    if sys.stdout.isatty() and _console(sys.stdout).color_system:
        import pygments
        from pygments.formatters import terminal
        from pygments.lexers import get_lexer_by_name
        from pygments.token import Error

        # MLIR and SASS have no lexer. What the nearest one does not know is no error.
        colours = {**terminal.TERMINAL_COLORS, Error: ("", "")}
        lexer = get_lexer_by_name(_LEXERS.get(language, language), stripnl=False)
        text = pygments.highlight(text, lexer, terminal.TerminalFormatter(colorscheme=colours))
    click.echo(text, _lenient(sys.stdout), nl=False)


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
    _lenient(sys.stdout).writelines(layout.format(*row).rstrip() + "\n" for row in texts)
    sys.stdout.flush()


def _rich_table(
    titles: Sequence[str], rows: Sequence[Sequence[Cell]], right: Collection[int]
) -> None:
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=bool(titles), header_style="dim")
    console = _console(sys.stdout)
    is_roomy = console.width >= 80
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
    console.print(grid)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_json_list(items: Iterable[object]) -> None:
    """An item a line, so that a long list is never held as text."""
    separator = "["
    for item in items:
        sys.stdout.write(f"{separator}\n  {json.dumps(item)}")
        separator = ","
    click.echo("[]" if separator == "[" else "\n]")


def progress(items: Collection[_T], label: str) -> Iterator[_T]:
    """Shows a bar on stderr, if that is a terminal, and takes it away afterwards."""
    if not items or not sys.stderr.isatty():
        yield from items
        return
    from rich.progress import Progress

    with Progress(
        console=_console(sys.stderr), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        yield from bar.track(items, total=len(items), description=label)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def amount(usage: tuple[int, int]) -> str:
    """Of bytes and files."""
    return f"{counted(usage[1], 'file')} ({size(usage[0])})"


def duration(ms: float) -> str:
    for unit, length, start in (("h", 3.6e6, 7.2e6), ("min", 6e4, 1.2e5), ("s", 1e3, 1e3)):
        if ms >= start:
            return f"{ms / length:.1f} {unit}"
    return f"{ms:.0f} ms" if ms >= 10 or not ms else f"{ms:.1f} ms"


def moment(seconds: float) -> str:
    with contextlib.suppress(OverflowError, OSError, ValueError):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    return "unknown"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun = (
            f"{noun[:-1]}ies" if noun.endswith("y") else noun + ("es" if noun[-1] == "s" else "s")
        )
    return f"{count:,} {noun}"
