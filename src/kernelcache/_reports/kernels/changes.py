"""A diff of two stages, without what any edit shifts: addresses, lines and numbered names."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

# Parentheses as deep as MLIR's call sites nest, with strings in them.
_INSIDE = r'(?:"(?:\\.|[^"\\])*"|[^()"])'
for _ in range(8):
    _INSIDE = rf'(?:"(?:\\.|[^"\\])*"|[^()"]|\({_INSIDE}*\))'
_MLIR = re.compile(rf"^#loc\d* = .*| loc\({_INSIDE}*\)", re.MULTILINE)
_NOISE = {
    "ttgir": _MLIR,
    "mlir": _MLIR,
    "ptx": re.compile(
        r"^\s*\.section\s+\.debug\w+\s*\{[^}]*\}|^\s*\.(?:loc|file|reg)\s.*"
        r"|^\$L__(?:tmp|func_begin|func_end)\d+:|//.*",
        re.MULTILINE,
    ),
    "sass": re.compile(r"/\*[0-9a-f]{4,}\*/|^\s*(?://|\.size\s).*|^.*\bNOP;?\s*$", re.MULTILINE),
    "amdgcn": re.compile(
        r"^\s*\.section\s+\.debug(?s:.*?)(?=^\s*\.amdgpu_metadata|\Z)|^\s*\.(?:loc|file)\s.*"
        r"|^\.Ltmp\d+:|;.*",
        re.MULTILINE,
    ),
    "cu": re.compile(r"^#line .*", re.MULTILINE),
    "py": re.compile(r"^# (?:kernel path|AOT ID): .*", re.MULTILINE),
}
# Values, virtual registers and labels. One more of them renumbers all that follow.
_VALUES = re.compile(r"%[\w$]+|\^bb\d+")
_LABELS_AND_REGISTERS = re.compile(r"(?:%[a-z]{1,2}|\$L__BB\d+_|\.L_x_|\.LBB\d+_)\d+\b")


def _lines(text: str, language: str) -> list[str]:
    lines = (line.rstrip() for line in _NOISE[language].sub("", text).split("\n"))
    if language == "sass":  # its padding follows the width of the addresses
        lines = (" ".join(line.split()) for line in lines)
    return list(filter(None, lines))


def unified(old: str, new: str, language: str, titles: tuple[str, str]) -> str:
    before, after = _lines(old, language), _lines(new, language)
    names = _VALUES if _NOISE[language] is _MLIR else _LABELS_AND_REGISTERS
    for one, other in list(_renumbered(before, after, names)):
        before[one] = after[other]
    return "".join(
        f"{line}\n" for line in difflib.unified_diff(before, after, *titles, lineterm="")
    )


def _renumbered(
    before: list[str], after: list[str], names: re.Pattern[str]
) -> Iterator[tuple[int, int]]:
    """The pairs of lines that differ only in names, where each name still means the same value."""
    old, new = ([names.sub("%", line) for line in lines] for lines in (before, after))
    now_called: dict[str, str] = {}
    once_called: dict[str, str] = {}
    for start, other, size in difflib.SequenceMatcher(None, old, new).get_matching_blocks():
        for one, two in zip(range(start, start + size), range(other, other + size), strict=True):
            if ".entry" in before[one]:  # each PTX kernel counts from 1
                now_called, once_called = {}, {}
            is_same, results = True, _results_end(before[one])
            for was, now in zip(
                names.finditer(before[one]), names.findall(after[two]), strict=True
            ):
                if was.start() < results or (was[0] not in now_called and now not in once_called):
                    now_called[was[0]], once_called[now] = now, was[0]
                is_same &= now_called.get(was[0]) == now
            if is_same:
                yield one, two


def _results_end(line: str) -> int:
    """Names before this place get their values in this line. MLIR uses a name again later."""
    words = line.split()
    if words[0].startswith(("^bb", "tt.func")):
        return len(line)
    return line.find(" = ") if words[0].startswith(("%", "scf.for")) else 0
