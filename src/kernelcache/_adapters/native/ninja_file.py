"""Reads the ninja files that libraries generate, so that a hit need not run ninja."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kernelcache.adapter import Uncacheable

_CONTINUED = re.compile(r"(\$\$)|\$\n *")
_ESCAPE = re.compile(r"\$(?:([$ :])|\{([\w.-]+)\}|([\w-]+))")
_TOKEN = re.compile(r"(?:\$.|[^$ :|])+|:|\|\|?")
_BINDING = re.compile(r"( *)([\w.-]+) *= *(.*)")


class Step(NamedTuple):
    """Paths are as the file spells them, and count from the build folder."""

    output: str
    sources: list[str]
    command: str


class NinjaFile(NamedTuple):
    steps: list[Step]
    product: str


def _expand(text: str, value_of: Callable[[str], str]) -> str:
    return _ESCAPE.sub(lambda match: match[1] or value_of(match[2] or match[3]), text)


def parse(text: str) -> NinjaFile:
    """Raises Uncacheable for the parts of ninja's language that no such library uses."""
    variables: dict[str, str] = {}
    rules: dict[str, dict[str, str]] = {}
    builds: list[tuple[list[str], dict[str, str]]] = []
    products: list[str] = []
    block: dict[str, str] = {}
    is_rule = False

    def expand(text: str) -> str:
        return _expand(text, lambda name: variables.get(name, ""))

    for line in _CONTINUED.sub(lambda match: match[1] or "", text).split("\n"):
        word, _, rest = line.partition(" ")
        if binding := _BINDING.fullmatch(line):
            indent, name, value = binding.groups()
            (block if indent else variables)[name] = value if indent and is_rule else expand(value)
        elif word == "rule":
            block, is_rule = rules.setdefault(rest.strip(), {}), True
        elif word == "build":
            block, is_rule = {}, False
            builds.append((list(map(expand, _TOKEN.findall(rest))), block))
        elif word == "default":
            products += map(expand, _TOKEN.findall(rest))
        elif line.strip() and not line.lstrip().startswith("#"):
            raise Uncacheable(f"its ninja file has a line that starts with {word!r}")
    if len(products) != 1:
        raise Uncacheable("its ninja file does not build exactly one file")
    return NinjaFile([_step(*build, rules, variables) for build in builds], products[0])


def _step(
    tokens: list[str],
    own: Mapping[str, str],
    rules: Mapping[str, Mapping[str, str]],
    variables: Mapping[str, str],
) -> Step:
    output, colon, name, *paths = tokens
    rule = rules.get(name, {})
    if colon != ":" or "command" not in rule or "rspfile" in rule:
        raise Uncacheable(f"the step for {output} in its ninja file is not a plain command")
    explicit = paths[: next((i for i, path in enumerate(paths) if path[:1] == "|"), None)]
    known = {**own, "in": shlex.join(explicit), "out": shlex.quote(output)}

    def value_of(name: str) -> str:
        if name in rule and name not in known:
            return _expand(rule[name], value_of)
        return known.get(name, variables.get(name, ""))

    return Step(output, [path for path in paths if path[:1] != "|"], value_of("command"))
