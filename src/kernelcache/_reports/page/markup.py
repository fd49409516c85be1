"""HTML in which all text is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from kernelcache._reports.words import printable


class Html(str):
    """Markup of our own making."""


def escaped(text: str) -> str:
    return text if isinstance(text, Html) else html.escape(printable(text))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """`name` may have a class, as in "div.bar"."""
    name, _, css = name.partition(".")
    given = {"class": css, **attributes}
    pairs = "".join(f' {key}="{escaped(value)}"' for key, value in given.items() if value)
    return Html(f"<{name}{pairs}>{''.join(map(escaped, children))}</{name}>")


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], css: str) -> Html:
    head = tag("tr", *(tag("th", title) for title in titles))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag(f"table.{css}", tag("thead", head), tag("tbody", *body))
