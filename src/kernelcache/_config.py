"""Every setting, read in one place.

A block's `override` beats `configure`, which beats the variable, which beats the default.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from kernelcache._runtime import environment, libraries, target
from kernelcache._runtime.messages import warn_once

PREFIX = "KERNELCACHE_"
# Private: where `run --summary` wants a copy of each event.
RUN_EVENTS = "_KERNELCACHE_RUN_EVENTS"
# How the text of a key begins.
PUBLIC_KEY, SECRET_KEY = "kernelcache-public-", "kernelcache-secret-"


class Secret:
    """A setting that holds a credential. Printing it gives only what may be shown."""

    __slots__ = ("_shown", "text")

    def __init__(self, text: str, shown: str) -> None:
        self.text, self._shown = text, shown

    def __repr__(self) -> str:
        return self._shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)


class Settings(NamedTuple):
    dir: str | None = None  # None: the user's own folder
    disable: bool = False
    recompile: bool = False
    target: str | None = None
    lock_timeout: float = 300.0
    verify: bool = False
    log: str = "off"
    on_compile: str = "allow"
    max_size: int = 10 << 30
    max_files: int = 200_000
    adapters: frozenset[str] = frozenset(libraries.HOOKED_AFTER)
    share_tuning: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    remote: Secret | None = None
    remote_mode: str = "readwrite"
    remote_timeout: float = 1.5  # outlasts one lost TCP handshake, which costs a second
    signing_key: Secret | None = None
    trusted_keys: tuple[str, ...] = ()


_TRUE = ("1", "true", "yes", "y", "on")
_FALSE = ("0", "false", "no", "n", "off")
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_SECONDS |= {"sec": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
# As in ccache, GB is a power of ten, and G and GiB are powers of two.
_BYTES: dict[str, float] = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _BYTES |= {_letter: 1024**_power, f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
    _BYTES[f"{_letter}b"] = 1000**_power


def _word(value: object) -> str:
    return str(value).strip().lower()


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    text = re.sub(r"(?<=\d)[_,](?=\d{3})", "", _word(value))
    match = _QUANTITY.fullmatch(text)
    unit = match and (units.get(match[3]) or (match[3][1:] and units.get(match[3].rstrip("s"))))
    if not match or not unit:
        raise ValueError(f"expected {expected}")
    return float(match[1] + (match[2] or "")) * unit


def parse_switch(value: object) -> bool:
    if _word(value) not in _TRUE + _FALSE:
        raise ValueError("expected 1, true, yes or on, or 0, false, no or off")
    return _word(value) in _TRUE


def parse_duration(value: object) -> float:
    return _quantity(value, _SECONDS, "a time such as 300, 90s, 5m, 12h or 30d")


def parse_size(value: object) -> int:
    return int(_quantity(value, _BYTES, "a size such as 10G, 10 GiB or 1.5gb"))


def parse_count(value: object) -> int:
    return int(_quantity(value, {"": 1, "k": 1e3, "m": 1e6}, "a number such as 200000 or 200k"))


def parse_path(value: object) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)) or "\0" in os.fsdecode(value):
        raise ValueError("expected a path")
    path = os.path.expanduser(os.fsdecode(value).strip())
    if path.startswith("~"):
        raise ValueError("there is no home folder for ~ to stand for")
    return os.path.abspath(path)


def parse_target(value: object) -> str:
    match = re.fullmatch(r"(?:sm[_-]?)?(\d{1,2})\.?(\d[af]?)", _word(value))
    if match:
        return f"sm_{match[1]}{match[2]}"
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", _word(value)):
        return _word(value)
    raise ValueError("expected a GPU architecture such as sm_90a")


def _parse_log(value: object) -> str:
    if _word(value) not in (*_TRUE, *_FALSE, "all"):
        raise ValueError("expected 0, 1 or all")
    return "all" if _word(value) == "all" else "on" if _word(value) in _TRUE else "off"


def _parse_on_compile(value: object) -> str:
    if _word(value) not in ("allow", "warn", "error"):
        raise ValueError("expected allow, warn or error")
    return _word(value)


def _parse_adapters(value: object) -> frozenset[str]:
    """Names, or names to leave out, as in "-triton"."""
    text = " ".join(map(str, value)) if isinstance(value, (list, tuple, set, frozenset)) else value
    words, known = re.findall(r"[^,;:\s]+", _word(text)), set(libraries.HOOKED_AFTER)
    chosen = set(known) if words and words[0].startswith("-") else set()
    for word in words:
        name = re.sub("[-.]", "_", word.lstrip("+-"))
        name = libraries.ALIASES.get(name, name)
        if name not in (*known, "all", "none"):
            raise ValueError(f"expected all, none, or some of {', '.join(libraries.HOOKED_AFTER)}")
        named = known if name == "all" else known & {name}
        chosen = chosen - named if word.startswith("-") else chosen | named
    return frozenset(chosen)


def _parse_patterns(value: object) -> tuple[str, ...]:
    text = " ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    if _word(text) in _TRUE + _FALSE:
        return ("*",) if parse_switch(text) else ()
    return tuple(re.findall(r"[^,;\s]+", text))


def _items(value: object, separators: str) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in re.split(separators, value) if item.strip()]
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _parse_paths(value: object) -> tuple[str, ...]:
    return _joined((), tuple(map(parse_path, _items(value, ":"))))


def _joined(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second))


def parse_remote(value: object) -> Secret:
    text = value.text if isinstance(value, Secret) else str(value).strip()
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    if scheme not in ("s3", "gs", "az", "redis", "rediss", "file") or not rest:
        raise ValueError("expected a URL with s3://, gs://, az://, redis://, rediss:// or file://")
    if scheme == "file":
        if not rest.startswith("/"):
            raise ValueError("expected an absolute path, as in file:///mnt/kernels")
        return Secret(f"file://{rest}", f"file://{rest}")
    user, _, place = rest.rpartition("@")
    # Parsers would take the start of such a password for the host, and print it.
    if re.search(r"[/?#\[\]]", user):
        raise ValueError("percent-encode each of / ? # [ ] @ in a password or a path")
    if not scheme.startswith("redis") and (user or "?" in place):
        raise ValueError(
            "expected a bucket and a path only; credentials go in the cloud's variables"
        )
    return Secret(f"{scheme}://{rest}", f"{scheme}://{re.split('[?#]', place)[0]}")


def _parse_remote_mode(value: object) -> str:
    if _word(value) not in ("read", "readwrite"):
        raise ValueError("expected read or readwrite")
    return _word(value)


def _parse_remote_timeout(value: object) -> float:
    if not 0 < parse_duration(value) <= 3600:
        raise ValueError("expected a time above 0 and up to 1h")
    return parse_duration(value)


def _parse_key(value: object, prefix: str) -> str:
    """A key, or the absolute path of a file that holds it."""
    if not (isinstance(value, str) and re.match("kernelcache-(public|secret)-", value.strip())):
        return parse_path(value)
    if not re.fullmatch(prefix + "[0-9a-f]{64}", value.strip()):
        raise ValueError(f"expected {prefix} and 64 hex digits, as `kernelcache keygen` writes it")
    return value.strip()


def _parse_signing_key(value: object) -> Secret:
    return value if isinstance(value, Secret) else Secret(_parse_key(value, SECRET_KEY), "(set)")


def _parse_trusted_keys(value: object) -> tuple[str, ...]:
    items = _items(value, r"[,;:\n]|\s(?=kernelcache-)")
    if not items:
        raise ValueError("expected public keys, or files that hold them")
    return tuple(item and _parse_key(item, PUBLIC_KEY) for item in items)


_PARSERS: dict[str, Callable[[object], Any]] = {
    "dir": parse_path,
    "disable": parse_switch,
    "recompile": parse_switch,
    "target": parse_target,
    "lock_timeout": parse_duration,
    "verify": parse_switch,
    "log": _parse_log,
    "on_compile": _parse_on_compile,
    "max_size": parse_size,
    "max_files": parse_count,
    "adapters": _parse_adapters,
    "share_tuning": _parse_patterns,
    "read_only": _parse_paths,
    "remote": parse_remote,
    "remote_mode": _parse_remote_mode,
    "remote_timeout": _parse_remote_timeout,
    "signing_key": _parse_signing_key,
    "trusted_keys": _parse_trusted_keys,
}
# A bad value of these may still hold a credential.
_NEVER_QUOTED = {"remote", "signing_key", "trusted_keys"}
# For these, a typing error must not grant what the default does.
_IF_BAD: dict[str, tuple[Any, str]] = {
    "remote_mode": ("read", "Only reading."),
    "trusted_keys": (("",), "No key is trusted, so no entry from elsewhere is used."),
}
# These decide what a memory hit does, so the memory tier's fast path must hear of them.
_SEEN_BY_MEMORY = {"recompile", "target", "log", "adapters"}

_configured: dict[str, Any] = {}
_block_targets: list[list[str | None]] = []
_overridden: ContextVar[Mapping[str, Any] | None] = ContextVar("overridden", default=None)
_process: tuple[Mapping[str, str], Settings] | None = None

# True where a memory hit needs more than the fast path gives it.
careful: ContextVar[bool] = ContextVar("careful", default=False)
# Called when the fast path's answers may no longer hold in any thread.
on_change: list[Callable[[], None]] = []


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
    found |= {name: PREFIX + name.upper() for name in _from_variables()}
    found |= dict.fromkeys(_configured, "configure()")
    return found | dict.fromkeys(_overridden.get() or (), "override()")


def bad_variables() -> dict[str, str]:
    """What is wrong with each variable that is being ignored."""
    problems: dict[str, str] = {}
    _from_variables(problems)
    return problems


def _from_variables(problems: dict[str, str] | None = None) -> dict[str, Any]:
    variables, values = environment.snapshot(), {}
    if "native_dsl_compile" in re.split(r"[,+\s]", variables.get("TORCH_LOGS", "")):
        values["log"] = "on"
    for name, parse in _PARSERS.items():
        variable = PREFIX + name.upper()
        text = variables.get(variable, "").strip()
        try:
            if text:
                values[name] = parse(text)
        except (ValueError, OSError) as error:
            instead = "Using the default."
            if name in _IF_BAD:
                values[name], instead = _IF_BAD[name]
            message = f"ignoring {variable}{_quoted(name, text)}: {error}. {instead}"
            if problems is None:
                warn_once((variable, text), message)
            else:
                problems[variable] = message
    return values


def _quoted(name: str, value: object) -> str:
    return "" if name in _NEVER_QUOTED else f"={value!r}"


def _over(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Layers add up, so that a library can ship one without hiding the user's."""
    values = {**below, **above}
    if below.get("read_only") and above.get("read_only"):
        values["read_only"] = _joined(below["read_only"], above["read_only"])
    return values


def _reload() -> tuple[Mapping[str, str], Settings]:
    global _process
    values = _over(_from_variables(), _configured)
    if _block_targets:
        values["target"] = _block_targets[-1][0]
    earlier, now = _process, Settings(**values)
    target.choose(now.target)
    process = _process = (environment.snapshot(), now)
    if earlier and any(getattr(earlier[1], name) != getattr(now, name) for name in _SEEN_BY_MEMORY):
        changed()
    return process


def changed() -> None:
    for callback in on_change:
        callback()


def _parsed(given: Mapping[str, object]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise TypeError(f"kernelcache has no setting {name!r}; it has {', '.join(_PARSERS)}")
        try:
            values[name] = None if value is None or value == "" else _PARSERS[name](value)
        except ValueError as error:
            given_as = name + _quoted(name, value)
            raise ValueError(f"bad {given_as} ({PREFIX}{name.upper()}): {error}") from None
    return values


def configure(**settings: object) -> None:
    """Changes settings for the whole process. Each is named like its variable, in lower case.

    None goes back to the variable or the default. A bad value raises, and changes nothing.
    `read_only` adds to the layers that are already set.
    """
    for name, value in _parsed(settings).items():
        if value is None:
            _configured.pop(name, None)
        else:
            _configured.update(_over(_configured, {name: value}))
    _reload()


@contextlib.contextmanager
def override(**settings: object) -> Iterator[None]:
    """Changes settings for a block, in this thread or task.

    `target` is the exception: libraries keep theirs for the whole process, so it holds there.
    """
    values = {name: value for name, value in _parsed(settings).items() if value is not None}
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
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
