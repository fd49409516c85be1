"""Every setting: its default, and how its value may be written."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from kernelcache._host.adapters import named, table
from kernelcache._host.settings.quantities import parse_duration, parse_max_files, parse_max_size
from kernelcache._model import pattern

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
    job: str | None = None
    on_compile: str = "allow"
    max_size: int = 10 << 30
    max_files: int = 200_000
    adapters: frozenset[str] = frozenset()  # `config` puts in all that are known
    share_tuning: tuple[str, ...] = ()
    jobs: int = 0  # 0: as many as the host has room for
    full_tuning: bool = False
    trust_toolchain: bool = False
    untested: bool = False
    read_only: tuple[str, ...] = ()
    remote: Secret | None = None
    remote_mode: str = "readwrite"
    remote_timeout: float = 1.5  # outlasts one lost TCP handshake, which costs a second
    http_token: Secret | None = None
    signing_key: Secret | None = None
    trusted_keys: tuple[str, ...] = ()


_TRUE = ("1", "true", "yes", "y", "on")
_FALSE = ("0", "false", "no", "n", "off")
# Every event holds it.
_MAX_JOB = 200
_REMOTES = ("s3", "gs", "az", "https", "http", "redis", "rediss", "file")
_URL = pattern(r"\w\w+://|(s3|gs|az|rediss?|file):/")
# What a shell would have dealt with. An env file, a unit file or a pod's spec leaves it in.
_SHELL_SYNTAX = {
    r"""(^|/)["'`]|["'`]$""": "its quotes would be part of the name; leave them out",
    r"\$[A-Za-z_{(]": "no shell has expanded its $; write the path in full",
    r"\s#": "its comment would be part of the name; put that on a line of its own",
}
_base_folder = ContextVar("base_folder", default="")


def _word(value: object) -> str:
    return str(value).strip().lower()


def parse_switch(value: object) -> bool:
    if _word(value) not in _TRUE + _FALSE:
        raise ValueError("expected 1, true, yes or on, or 0, false, no or off")
    return _word(value) in _TRUE


def parse_path(value: object) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)) or "\0" in os.fsdecode(value):
        raise ValueError("expected a path")
    if isinstance(value, str):
        _refuse_url(value)
        _refuse_shell_syntax(value.strip())
    path = os.path.expanduser(os.fsdecode(value).strip())
    if path.startswith("~"):
        raise ValueError("there is no home folder for ~ to stand for")
    return os.path.abspath(os.path.join(_base_folder.get(), path))


@contextlib.contextmanager
def paths_from(folder: str) -> Iterator[None]:
    """In this block, a relative path counts from that folder."""
    token = _base_folder.set(folder)
    try:
        yield
    finally:
        _base_folder.reset(token)


def _refuse_url(text: str) -> None:
    if ":/" in text and _URL.match(text.strip().lower()):
        raise ValueError("expected a path; a URL goes in KERNELCACHE_REMOTE")


def _refuse_shell_syntax(path: str) -> None:
    """A folder that exists under such a name, in an absolute path, is taken as meant."""
    if set(path).isdisjoint("\"'`$#"):  # spares most processes the compiling of the patterns
        return
    for syntax, problem in _SHELL_SYNTAX.items():
        for match in re.finditer(syntax, path):
            upto = path[: match.end()] + path[match.end() :].partition("/")[0]
            if not (os.path.isabs(upto) and os.path.exists(upto)):
                raise ValueError(problem)


def parse_target(value: object) -> str:
    match = re.fullmatch(r"(?:sm[_-]?)?(\d{1,2})\.?(\d[af]?)", _word(value))
    if match:
        return f"sm_{match[1]}{match[2]}"
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", _word(value)):
        return _word(value)
    raise ValueError("expected a GPU architecture such as sm_90a")


def _parse_jobs(value: object) -> int:
    if not re.fullmatch(r"auto|\+?[0-9]{1,4}", _word(value)):
        raise ValueError("expected a number of workers such as 8, 1 for none, or auto")
    return int(_word(value).replace("auto", "0"))


def parse_job(value: object) -> str:
    text = str(value).strip()
    if not (0 < len(text) <= _MAX_JOB and text.isprintable()):
        raise ValueError(f"expected a name of up to {_MAX_JOB} printable characters")
    return text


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
    words = re.findall(r"[^,;:\s]+", _word(text))
    names = [word.lstrip("+-") for word in words]
    names = [name if name in ("all", "none") else named(name) or "" for name in names]
    if not all(names):
        raise ValueError(f"expected all, none, or some of {', '.join(table())}")
    chosen = set(table()) if words and words[0].startswith("-") else set()
    for word, name in zip(words, names, strict=True):
        meant = set(table()) if name == "all" else table().keys() & {name}
        chosen = chosen - meant if word.startswith("-") else chosen | meant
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


def _parse_layers(value: object) -> tuple[str, ...]:
    if "://" not in str(value):
        for word in _items(value, r"[,;\s]"):
            _refuse_lost_slash(str(word))
        return joined((), tuple(map(parse_path, _items(value, ":"))))
    from kernelcache._host.settings import urls

    items = urls.split(value) if isinstance(value, str) else _items(value, ":")
    parsed = (urls.parse(one) if "://" in str(one) else one for one in items)
    return joined((), tuple(one if type(one) is urls.Url else parse_path(one) for one in parsed))


def _refuse_lost_slash(text: str) -> None:
    if re.search(r"(?i)(^|:)(https?|s3|gs|az|oci|file):/", text):
        raise ValueError("expected two slashes in the URL, as in https://host/kernels.bundle")


def joined(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second))


def parse_remote(value: object) -> Secret:
    text = value.text if isinstance(value, Secret) else str(value).strip()
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    if scheme not in _REMOTES or not rest:
        raise ValueError(f"expected a URL with one of {', '.join(f'{s}://' for s in _REMOTES)}")
    if scheme == "file":
        if not rest.startswith("/"):
            raise ValueError("expected an absolute path, as in file:///mnt/kernels")
        _refuse_shell_syntax(rest)
        return Secret(f"file://{rest}", f"file://{rest}")
    user, _, place = rest.rpartition("@")
    # Parsers would take the start of such a password for the host, and print it.
    if re.search(r"[/?#\[\]]", user):
        raise ValueError("percent-encode each of / ? # [ ] @ in a password or a path")
    if scheme.startswith("http"):
        if re.search(r"""[?#\s"']""", place):
            raise ValueError("expected a server and a path only")
    elif not scheme.startswith("redis") and (user or "?" in place):
        raise ValueError(
            "expected a bucket and a path only; credentials go in the cloud's variables"
        )
    return Secret(f"{scheme}://{rest}", f"{scheme}://{re.split('[?#]', place)[0]}")


def parse_token(value: object) -> Secret:
    text = value.text if isinstance(value, Secret) else str(value)
    text = re.sub(r"(?i)^(authorization:\s*)?bearer\s+", "", text.strip())
    if not re.fullmatch(r"[!-~]+", text) or re.search(r"""^["'`$]|["'`]$""", text):
        raise ValueError("expected the token alone, with no quotes, spaces or unexpanded $")
    return Secret(text, "(set)")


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


PARSERS: dict[str, Callable[[object], Any]] = {
    "dir": parse_path,
    "disable": parse_switch,
    "recompile": parse_switch,
    "target": parse_target,
    "lock_timeout": parse_duration,
    "verify": parse_switch,
    "log": _parse_log,
    "job": parse_job,
    "on_compile": _parse_on_compile,
    "max_size": parse_max_size,
    "max_files": parse_max_files,
    "adapters": _parse_adapters,
    "share_tuning": _parse_patterns,
    "jobs": _parse_jobs,
    "full_tuning": parse_switch,
    "trust_toolchain": parse_switch,
    "untested": parse_switch,
    "read_only": _parse_layers,
    "remote": parse_remote,
    "remote_mode": _parse_remote_mode,
    "remote_timeout": _parse_remote_timeout,
    "http_token": parse_token,
    "signing_key": _parse_signing_key,
    "trusted_keys": _parse_trusted_keys,
}
