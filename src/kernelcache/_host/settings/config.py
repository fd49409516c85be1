"""Which settings are in force.

A block's `override` beats `configure`, which beats the variable, then the project's file, then
the default.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from kernelcache._host import environment, target
from kernelcache._host.adapters import table
from kernelcache._host.messages import warn_once
from kernelcache._host.settings import PARSERS, given, joined
from kernelcache._host.settings import Settings as Settings
from kernelcache._host.settings.given import PREFIX as PREFIX
from kernelcache._model import careful as careful
from kernelcache._model import on_change as on_change

# Private: where `run --summary` wants a copy of each event.
RUN_EVENTS = "_KERNELCACHE_RUN_EVENTS"

# These decide what a memory hit does, so the memory tier's fast path must hear of them.
_SEEN_BY_MEMORY = {"recompile", "target", "log", "adapters"}

_configured: dict[str, Any] = {}
_block_targets: list[list[str | None]] = []
_overridden: ContextVar[Mapping[str, Any] | None] = ContextVar("overridden", default=None)
_process: tuple[Mapping[str, str], Settings] | None = None


def settings() -> Settings:
    """The settings in force here. Variables are read again whenever one has changed."""
    process = _process
    if process is None or process[0] is not environment.snapshot():
        process = _reload()
    overridden = _overridden.get()
    if not overridden:
        return process[1]
    return process[1]._replace(**_over({"read_only": process[1].read_only}, overridden))


def origins() -> dict[str, str]:
    """Where each setting in force came from."""
    found = dict.fromkeys(Settings._fields, "default")
    found |= given.read().origins
    found |= dict.fromkeys(_configured, "configure()")
    return found | dict.fromkeys(_overridden.get() or (), "override()")


def _over(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Layers add up, so that a library can ship one without hiding the user's."""
    values = {**below, **above}
    if below.get("read_only") and above.get("read_only"):
        values["read_only"] = joined(below["read_only"], above["read_only"])
    return values


def _reload() -> tuple[Mapping[str, str], Settings]:
    global _process
    values, _, problems = given.read()
    for problem in problems:
        warn_once(problem, problem.message)
    values = _over(values, _configured)
    if _block_targets:
        values["target"] = _block_targets[-1][0]
    earlier, now = _process, Settings(**{"adapters": frozenset(table()), **values})
    target.choose(now.target)
    process = _process = (environment.snapshot(), now)
    if earlier and any(getattr(earlier[1], name) != getattr(now, name) for name in _SEEN_BY_MEMORY):
        changed()
    return process


def changed() -> None:
    for callback in on_change:
        callback()


def as_variables(*, leave_out: Iterable[str] = ()) -> dict[str, str]:
    """The settings in force, `configure` and `override` included, for another process."""
    spelled = {}
    for name, value in settings()._asdict().items():
        if name == "adapters":
            value = ",".join(sorted(value)) or "none"
        elif name == "max_size":
            value = f"{value}B"
        elif isinstance(value, tuple):  # an empty item stands for a bad key, and must stay bad
            value = (":" if name == "read_only" else ",").join(item or "," for item in value)
        if name not in leave_out:
            text = "" if value is None else str(getattr(value, "text", value))
            spelled[PREFIX + name.upper()] = f"{value:f}" if type(value) is float else text
    return spelled


def adopt(variables: Mapping[str, str]) -> None:
    """In a worker: takes `as_variables` in place of the settings that it inherited."""
    _configured.clear()
    _overridden.set(None)
    os.environ.update(variables)
    _reload()


def pass_to_children() -> None:
    """For changes made in code: spawned children inherit only the environment, which lacks them."""
    from kernelcache._host import children

    children.pass_on(as_variables, _follow_parent)


def _follow_parent(variables: Mapping[str, str]) -> None:
    adopt(variables)
    pass_to_children()


def _parsed(keywords: Mapping[str, object]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in PARSERS:
            raise TypeError(f"kernelcache has no setting {name!r}; it has {', '.join(PARSERS)}")
        try:
            values[name] = None if value is None or value == "" else PARSERS[name](value)
        except ValueError as error:
            given_as = name + given.quoted(name, value)
            raise ValueError(f"bad {given_as} ({PREFIX}{name.upper()}): {error}") from None
    return values


def configure(**settings: object) -> None:
    """Changes settings for the whole process. Each is named like its variable, in lower case.

    None undoes that. A bad value raises, and changes nothing.
    `read_only` adds to the layers that are already set.
    """
    for name, value in _parsed(settings).items():
        if value is None:
            _configured.pop(name, None)
        else:
            _configured.update(_over(_configured, {name: value}))
            pass_to_children()
    _reload()


@contextlib.contextmanager
def override(**settings: object) -> Iterator[None]:
    """Changes settings for a block, in this thread or task.

    `target` is the exception: libraries keep theirs for the whole process, so it holds there.
    """
    values = {name: value for name, value in _parsed(settings).items() if value is not None}
    if values:
        pass_to_children()
    block_target = [values.pop("target", None)]
    with (
        setting(_overridden, _over(_overridden.get() or {}, values)),
        setting(careful, careful.get() or bool(values.keys() & _SEEN_BY_MEMORY)),
    ):
        try:
            if block_target[0]:
                _block_targets.append(block_target)
                _reload()
            yield
        finally:
            if block_target[0]:
                _block_targets[:] = [other for other in _block_targets if other is not block_target]
                _reload()


@contextlib.contextmanager
def unconfigured(names: Iterable[str]) -> Iterator[None]:
    """For a block, these settings come from their variables whatever `configure` has said."""
    earlier = {name: _configured.pop(name, None) for name in names}
    try:
        _reload()
        yield
    finally:
        configure(**dict.fromkeys(earlier))
        _configured.update({name: value for name, value in earlier.items() if value is not None})
        _reload()


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Sets a context variable for a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
