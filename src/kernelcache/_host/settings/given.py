"""The settings that the user has written, in the project's file and in variables."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kernelcache._host import environment
from kernelcache._host.settings import PARSERS, paths_from, settings_file
from kernelcache._host.settings.quantities import NO_LIMIT

PREFIX = "KERNELCACHE_"

# KERNELCACHE_ENABLE acts before any setting is read, so it has no key in the file.
_VARIABLES = (*PARSERS, "enable")
# A bad value of these may still hold a credential.
_NEVER_QUOTED = {"remote", "http_token", "signing_key", "trusted_keys"}
_LISTS = {"adapters", "share_tuning", "read_only", "trusted_keys"}
# What holds after a typing error, where the default would grant too much or delete entries.
_IF_BAD: dict[str, tuple[dict[str, Any], str]] = {
    "remote_mode": ({"remote_mode": "read"}, "Only reading."),
    "trusted_keys": (
        {"trusted_keys": ("",)},
        "No key is trusted, so no entry from elsewhere is used.",
    ),
    "max_size": ({"max_size": NO_LIMIT}, "The size has no limit until that is corrected."),
    "max_files": ({"max_files": NO_LIMIT}, "The files have no limit until that is corrected."),
    "dir": (
        {"max_size": NO_LIMIT, "max_files": NO_LIMIT},
        "Using the default folder, with no limits.",
    ),
}


class Problem(NamedTuple):
    """Something that is ignored. `origin` is a variable or a file. `setting` may be empty."""

    setting: str
    origin: str
    text: str

    @property
    def message(self) -> str:
        instead = _IF_BAD[self.setting][1] if self.setting in _IF_BAD else "Using the default."
        return f"ignoring {self.text}.{f' {instead}' if self.setting else ''}"


class GivenSettings(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, str]
    problems: list[Problem]


def read() -> GivenSettings:
    given = GivenSettings({}, {}, [])
    variables = environment.snapshot()
    _add_variables(given, variables)
    taken = {*given.values, *(problem.setting for problem in given.problems)}
    _add_file(given, taken | {*variables.get(environment.NOT_FROM_FILE, "").split()})
    for problem in given.problems:
        for name, value in _IF_BAD.get(problem.setting, ({}, ""))[0].items():
            given.values[name], given.origins[name] = value, problem.origin
    return given


def unknown_variables(likeness: float = 0.6) -> dict[str, str | None]:
    """Those with our prefix that are no setting, and the setting that each resembles."""
    found: dict[str, str | None] = {}
    for variable in environment.snapshot():
        name = variable.removeprefix(PREFIX)
        if name != variable and (name.lower() not in _VARIABLES or not name.isupper()):
            found[variable] = _nearest(name.lower(), _VARIABLES, likeness)
    return found


def _nearest(name: str, names: Iterable[str], likeness: float) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(name, names, 1, likeness)), None)


def quoted(name: str, value: object) -> str:
    is_secret = name in _NEVER_QUOTED or re.search(r":/.*[@?]", str(value))
    return "" if is_secret else f"={value!r}"


def _add_variables(given: GivenSettings, variables: Mapping[str, str]) -> None:
    torch_logs = variables.get("TORCH_LOGS")
    if torch_logs and "native_dsl_compile" in re.split(r"[,+\s]", torch_logs):
        given.values["log"], given.origins["log"] = "on", "TORCH_LOGS"
    for name, parse in PARSERS.items():
        variable = PREFIX + name.upper()
        text = variables.get(variable, "").strip()
        try:
            if text:
                given.values[name], given.origins[name] = parse(text), variable
        except (ValueError, OSError) as error:
            given.problems.append(
                Problem(name, variable, f"{variable}{quoted(name, text)}: {error}")
            )
    # Only a near miss counts, since a job's own variables may have our prefix too.
    for variable, meant in unknown_variables(likeness=0.75).items():
        if meant in ("dir", "max_size", "max_files") and meant not in given.values:
            text = f"{variable}: there is no such setting, but there is {PREFIX}{meant.upper()}"
            given.problems.append(Problem(meant, variable, text))


def _add_file(given: GivenSettings, taken: set[str]) -> None:
    """`taken` are the settings that a variable has decided. Their errors are only reported."""
    file, ignored = settings_file.search()
    given.problems.extend(Problem("", path, f"{path}: {why}") for path, why in ignored.items())
    if file is None:
        return

    def report(setting: str, text: str) -> None:
        given.problems.append(Problem("" if setting in taken else setting, file.path, text))

    if file.table is None:
        text = _as_setting(file.text)
        named = [name for name in _IF_BAD if re.search(rf"(?m)^\W*{name}\b", text)]
        if not text:  # it may hold any setting, so assume those whose loss does harm
            named = ["dir", "remote_mode", "trusted_keys"]
        for name in [name for name in named if name not in taken] or [""]:
            report(name, f"{file.path}: {file.error}")
        return
    names = set(map(_as_setting, file.table))
    for key, value in file.table.items():
        name = _as_setting(key)
        if name not in PARSERS:
            meant = _meant(name)
            hint = f"the nearest is {meant}" if meant else f"there are {', '.join(PARSERS)}"
            if name in ("enable", "enabled"):
                hint = f"set the variable {PREFIX}ENABLE=1"
            is_risky = meant in _IF_BAD and meant not in names
            report(
                str(meant) if is_risky else "", f"{key!r} in {file.path}: no such setting; {hint}"
            )
        elif value != "":
            try:
                with paths_from(os.path.dirname(file.path)):
                    parsed = PARSERS[name](_plain(name, value))
            except (ValueError, OSError) as error:
                report(name, f"{key}{quoted(name, value)} in {file.path}: {error}")
            else:
                if name not in taken:
                    given.values[name], given.origins[name] = parsed, file.path


def _as_setting(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _meant(name: str) -> str | None:
    """A word may be added, as in cache_dir and KERNELCACHE_DIR."""
    name = re.sub("^(kernel)?cache_", "", name)
    return _nearest(name, PARSERS, 0.6)


def _plain(name: str, value: object) -> object:
    """As a variable would spell it, so that `max_size = 20` is refused for its missing unit."""
    if name in _LISTS and isinstance(value, list) and all(type(item) is str for item in value):
        return value
    if not isinstance(value, (str, int, float)):
        raise ValueError(f"expected one value{', or a list of strings' if name in _LISTS else ''}")
    return str(value) if name == "max_size" else value
