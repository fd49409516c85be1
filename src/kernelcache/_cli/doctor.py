"""`doctor`: the settings, and whether this machine can do what the cache needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from kernelcache._cli import fit, output
from kernelcache._host import environment
from kernelcache._host.settings import config, urls
from kernelcache._host.settings.quantities import as_typed
from kernelcache._model.errors import cause
from kernelcache._reports.health import checks
from kernelcache._reports.health import sharing as sharing_checks
from kernelcache._reports.health.checks import FAULT, OK, WARNING, Finding
from kernelcache._store.tiers import directory_of

# In the order of the output.
CHECKS: dict[str, Callable[[], Iterable[Finding]]] = {
    "settings": checks.variables,
    "permissions": checks.permissions,
    "file system": checks.file_system,
    "locks": checks.locks,
    "noexec": checks.noexec,
    "read-only": sharing_checks.read_only,
    "keys": sharing_checks.keys,
    "remote": sharing_checks.remote,
    "linker": checks.linker,
    "target": checks.target,
    "adapters": fit.adapters,
}
_COLOURS = {OK: "green", WARNING: "yellow", FAULT: "bold red"}


@click.command()
@output.json_option
def doctor(as_json: bool) -> None:
    """Check the settings, the folder, the remote and each DSL. A fault gives status 1.

    A fault means that a part does not work, and a warning that it works less well than it could.
    Importing each library takes seconds, which KERNELCACHE_ADAPTERS=none skips.

    The JSON has `settings` (`value`, `origin`) and `checks` (`name`, `status`, `detail`, `remedy`).
    """
    settings, findings = _settings(), _findings()
    if as_json:
        output.print_json({"settings": settings, "checks": [f._asdict() for f in findings]})
    else:
        _print(settings, findings)
    if any(finding.status == FAULT for finding in findings):
        sys.exit(1)


def _settings() -> dict[str, dict[str, Any]]:
    settings, origins = config.settings(), config.origins()
    values = settings._asdict() | {"dir": directory_of(settings).path}
    return {name: {"value": _plain(v), "origin": origins[name]} for name, v in values.items()}


def _plain(value: object) -> object:
    """Fit for JSON, and for pasting into a bug report."""
    if value is None or isinstance(value, (int, float)):
        return as_typed(value) if isinstance(value, int) else value
    if isinstance(value, (frozenset, tuple)):
        return list(map(_plain, sorted(value) if isinstance(value, frozenset) else value))
    return environment.redactor().text(urls.shown(str(value)))


def _findings() -> list[Finding]:
    findings: list[Finding] = []
    for name, check in CHECKS.items():
        try:
            findings += check()
        except Exception as error:  # the other checks still have something to say
            remedy = "Fix what the message names, and run the doctor again."
            findings.append(Finding(name, FAULT, f"the check failed: {cause(error)}", remedy))
    redact = environment.redactor().text
    return [f._replace(detail=redact(f.detail), remedy=redact(f.remedy)) for f in findings]


def _shown(name: str, value: Any) -> str:
    if name in ("max_size", "max_files") and not value:
        return "no limit"
    if name == "jobs" and not value:
        return "auto"
    if name == "max_size":
        return output.size(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return (
        "not set" if value is None else f"{value:g} s" if isinstance(value, float) else str(value)
    )


def _print(settings: dict[str, dict[str, Any]], findings: list[Finding]) -> None:
    output.table(
        ("setting", "from", "value"),
        [(name, s["origin"], _shown(name, s["value"])) for name, s in settings.items()],
    )
    output.line()
    rows: list[tuple[output.Cell, ...]] = []
    for finding in findings:
        rows.append(((finding.status, _COLOURS[finding.status]), finding.name, finding.detail))
        if finding.remedy:
            rows.append(("", "", (finding.remedy, "bold")))
    output.table((), rows)
    faults, warnings = (sum(f.status == status for f in findings) for status in (FAULT, WARNING))
    output.heading(f"{output.counted(faults, 'fault')}, {output.counted(warnings, 'warning')}.")
