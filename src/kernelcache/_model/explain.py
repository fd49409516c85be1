"""Says in one line how two sets of named inputs differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernelcache._model import pattern
from kernelcache._model.redact import masked

# Causes first, by the first word of an input's name. Any other name ranks with the options.
_RANKS = {"argument": 0, "target": 1, "compiler": 1, "variable": 2, "file": 4, "constant": 5}
_OPTIONS = 3
# These follow from the others, and are named only when nothing else differs.
_DERIVED = {"code", "sources", "traced"}
# An edit makes other things reachable, so one of these that comes or goes is only its effect.
_REACHED = {"file", "constant", "line", "package"}
_MOST = 4
# With a number, it names one statement of a graph.
NODE = "traced node "
_DIGEST = pattern(r"#?[0-9a-f]{12,64}")


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names of the inputs that differ, the likeliest cause first."""
    names = [name for name in {**new, **old} if _differ(old.get(name), new.get(name))]
    # One new node moves all the later ones, so only the first that differs is named.
    if nodes := [name for name in names if name.startswith(NODE)]:
        names = [name for name in names if _word(name) != "traced"]
        names.append(min(nodes, key=lambda name: (len(name), name)))
    causes = [name for name in names if _word(name) not in _DERIVED]
    direct = [
        name for name in causes if (name in old and name in new) or _word(name) not in _REACHED
    ]
    return sorted(direct or causes or names, key=lambda name: _RANKS.get(_word(name), _OPTIONS))


def _differ(one: str | None, other: str | None) -> bool:
    if one == other or one is None or other is None:
        return one != other
    # Whether a value is masked depends on the variables of the process that stored it.
    hidden, plain = (one, other) if one.startswith("#") else (other, one)
    return not hidden.startswith("#") or hidden != masked(plain)


def explain(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    return in_words([(name, old.get(name), new.get(name)) for name in differences(old, new)])


def in_words(changes: Sequence[tuple[str, str | None, str | None]]) -> str:
    said = [describe(*change) for change in changes[:_MOST]]
    if len(changes) > _MOST:
        said.append(f"and {len(changes) - _MOST} more")
    return "; ".join(said)


def describe(name: str, old: str | None, new: str | None) -> str:
    subject = name.removeprefix("file ")
    if any(value is not None and _DIGEST.fullmatch(value) for value in (old, new)):
        if old is not None and new is not None:
            return f"{subject} changed"
        if _word(name) == "variable":
            return f"{subject} is now {'unset' if new is None else 'set'}"
        return f"{subject} is {'gone' if new is None else 'new'}"
    absent = "unset" if _word(name) == "variable" else "absent"
    return f"{subject} was {absent if old is None else old}, now {absent if new is None else new}"


def _word(name: str) -> str:
    return name.partition(" ")[0]
