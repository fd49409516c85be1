"""Reads the ninja files that libraries generate, so that a hit need not run ninja."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kernelcache.adapter import Uncacheable

_CONTINUED = re.compile(r"(\$\$)|\$\n *")
_ESCAPE = re.compile(r"\$(?:([$ :])|\{([\w.-]+)\}|([\w-]+))")
_TOKEN = re.compile(r"(?:\$.|[^$ :|])+|:|\|\|?")
_BINDING = re.compile(r"( *)([\w.-]+) *= *(.*)")
_OF_A_RULE = {"command", "description", "depfile", "deps", "restat", "pool"}


class BuildStep(NamedTuple):
    """Paths are as the file spells them, and count from the build folder."""

    output: str
    sources: list[str]
    command: str
    depfile: str


class NinjaFile(NamedTuple):
    steps: list[BuildStep]
    products: list[str]  # the outputs that were asked for


def _expand(text: str, value_of: Callable[[str], str]) -> str:
    return _ESCAPE.sub(lambda match: match[1] or value_of(match[2] or match[3]), text)


def read(folder: str, name: str, targets: Sequence[str] = ()) -> NinjaFile:
    with open(os.path.join(folder, name), "rb") as file:
        return parse(os.fsdecode(file.read()), targets)


def parse(text: str, targets: Sequence[str] = ()) -> NinjaFile:
    """The steps that `ninja targets` would take from a clean folder.

    Raises Uncacheable for the parts of ninja's language that no such library uses.
    """
    variables: dict[str, str] = {}
    rules: dict[str, dict[str, str]] = {}
    builds: list[tuple[list[str], dict[str, str]]] = []
    defaults: list[str] = []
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
            defaults += map(expand, _TOKEN.findall(rest))
        elif line.strip() and not line.lstrip().startswith("#"):
            raise Uncacheable(f"its ninja file has a line that starts with {word!r}")
    if "builddir" in variables or any(len(tokens) < 3 or tokens[1] != ":" for tokens, _ in builds):
        raise Uncacheable("its ninja file has a builddir, or a step with several outputs")
    needs = {tokens[0]: [t for t in tokens[3:] if t[:1] != "|"] for tokens, _ in builds}
    aliases = {tokens[0] for tokens, _ in builds if tokens[2] == "phony"}
    used = {path for paths in needs.values() for path in paths}
    asked = [*(targets or defaults or (output for output in needs if output not in used))]
    products = [
        path for path in _reached(asked, {a: needs[a] for a in aliases}) if path not in aliases
    ]
    if not products or any(path not in needs for path in products):
        raise Uncacheable("its ninja file has no step for its target")
    wanted = set(_reached(products, needs)) - aliases
    return NinjaFile([_step(*b, rules, variables) for b in builds if b[0][0] in wanted], products)


def _reached(start: Sequence[str], needs: Mapping[str, Sequence[str]]) -> list[str]:
    found = list(dict.fromkeys(start))
    for path in found:  # grows on the way
        found += [needed for needed in dict.fromkeys(needs.get(path, ())) if needed not in found]
    return found


def _step(
    tokens: list[str],
    own: Mapping[str, str],
    rules: Mapping[str, Mapping[str, str]],
    variables: Mapping[str, str],
) -> BuildStep:
    output, _, name, *paths = tokens
    rule = rules.get(name, {})
    if "command" not in rule or not _OF_A_RULE.issuperset(rule) or "dyndep" in own:
        raise Uncacheable(f"the step for {output} in its ninja file is not a plain command")
    explicit = paths[: next((i for i, path in enumerate(paths) if path[:1] == "|"), None)]
    known = {**own, "in": shlex.join(explicit), "out": shlex.quote(output)}

    def value_of(name: str) -> str:
        if name == "in_newline":
            raise Uncacheable(f"the command for {output} has several lines")
        if name in rule and name not in known:
            return _expand(rule[name], value_of)
        return known.get(name, variables.get(name, ""))

    command = value_of("command")
    known["out"] = output  # only a command has it quoted
    return BuildStep(
        output, [path for path in paths if path[:1] != "|"], command, value_of("depfile")
    )
