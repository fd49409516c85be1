"""The files that the assembler reads for `.incbin` and `.include`. No depfile lists them."""

from __future__ import annotations

from kernelcache._model import pattern

# A pattern that starts with fixed text is ten times as fast, so each spelling has its own.
_DIRECTIVES = [
    pattern(rf"\.{start}(?:{embed}\b|{include}(?=[ \t\"\\]))(?!\s*[=({{])")
    for start, embed, include in (("inc", "bin", "lude"), ("INC", "BIN", "LUDE"))
]
# As in `options.include`, but not in the string "\n.include".
_OBJECT = pattern(r"(?<!\\)[\w)\]]\Z")
_IN_STRING = pattern(r'[ \t]*\\"([^"\\\n%]+)\\"')
_BARE = pattern(r'[ \t]*"([^"\\\n%]+)"')
_IN_PIECES = [
    pattern(rf"\.(?!{word})" + r'(?:"\s*")?'.join(["", *word])) for word in ("incbin", "include")
]
# The word as a macro's argument or body, or as a string of its own.
_WORD = pattern(r'include(?:"?\s*[,)]|[ \t]*"?\n)')
_BEFORE_WORD = pattern(r'(?:\b(\w+)\((?:[^()]*,)?|#\s*define\s+\w+)\s*"?\.?\Z')
_RAW_STRING = pattern(r'R"\w*\(')


def files_in(text: str) -> list[str]:
    """Their names. An empty one stands for any that is not spelled out in one piece."""
    names = []
    for found in (found for one in _DIRECTIVES for found in one.finditer(text)):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        if found[0].lower() == ".include" and _OBJECT.search(before[-2:]):
            continue
        # Inside a C string, a bare quote ends the string, and a macro may follow.
        is_in_string = '"' in _RAW_STRING.sub("", before)
        name = (_IN_STRING if is_in_string else _BARE).match(text, found.end())
        names.append(name[1] if name else "")
    # A macro may put the directive together, from the bare word or from pieces of strings.
    rest = _DIRECTIVES[0].sub("", text) if "incbin" in text else ""
    is_in_pieces = "asm" in text and any(one.search(text) for one in _IN_PIECES)
    if "incbin" in rest or is_in_pieces or _has_bare_include(text):
        names.append("")
    return [*dict.fromkeys(names)]


def _has_bare_include(text: str) -> bool:
    starts = (found.start() for found in _WORD.finditer(text))
    before = (_BEFORE_WORD.search(text[text.rfind("\n", 0, at) + 1 : at]) for at in starts)
    callers = (found[1] for found in before if found)
    # A function may have a parameter of that name. A macro is in capitals, or is defined here.
    return any(not name or name.isupper() or f"define {name}(" in text for name in callers)
