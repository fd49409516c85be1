"""The table of adapters: ours, and those that other packages register.

This module loads in every process below `kernelcache run`, so it imports almost nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from types import ModuleType

GROUP = "kernelcache.adapters"
# Private: other packages' adapters, which `kernelcache run` looked up once for the whole job.
RESOLVED = "_KERNELCACHE_ADAPTERS"

# Whether `kernelcache run` or `enable()` has turned the adapters on.
enabled = False
# Those that have found a difference from the tested releases after they were installed.
stepped_aside: set[str] = set()
_table: dict[str, Adapter] = {}
_is_complete = False


class Adapter:
    """What an entry point names. It says when to load the adapter's code, and imports none.

    `module` has `install(library)`, which is called once a module in `after` has been imported,
    and may have `check(library)`, which is called first and raises Unsupported.
    With `first_use`, both wait until one of those places is used: see `hooks.FirstUse`.
    `slow_imports` are modules during whose import no full garbage collection runs.
    `patchable` are packages whose modules are copied after their import: see `copies`.
    `programs` are names of programs. When `subprocess` may be about to start one, the module's
    `start(original, process, args, *rest)` is called in place of `Popen._execute_child`.
    With `at_start`, `install(None)` is called as the cache is turned on, whatever the settings.
    `tested` maps packages to the releases that it was tested on. Ours are in `releases.TESTED`.
    `aliases` are other names for it in settings. Without the packages in `needs` it has no use.
    `compilers` maps the top-level packages that compile to their projects. A scan does not enter
    those, and counts them by the content of their files.
    `replays` maps each kind of recorded request to a function, as "module:name".
    `traces` says that a cached function may return its kernels, by a shortcut.
    """

    def __init__(
        self,
        name: str,
        module: str,
        *,
        after: Iterable[str],
        first_use: Iterable[str] = (),
        slow_imports: Iterable[str] = (),
        patchable: Iterable[str] = (),
        programs: Iterable[str] = (),
        at_start: bool = False,
        tested: Mapping[str, Iterable[str]] | None = None,
        aliases: Iterable[str] = (),
        needs: Iterable[str] = (),
        compilers: Mapping[str, str] | None = None,
        replays: Mapping[str, str] | None = None,
        traces: bool = False,
    ) -> None:
        self.name, self.module, self.traces = name, module, traces
        self.after = [after] if isinstance(after, str) else list(after)
        self.tested = {
            package: [releases] if isinstance(releases, str) else list(map(str, releases))
            for package, releases in (tested or {}).items()
        }
        self.first_use, self.slow_imports = list(first_use), list(slow_imports)
        self.patchable, self.programs = list(patchable), list(programs)
        self.at_start = at_start
        self.aliases, self.needs = list(aliases), list(needs)
        self.compilers, self.replays = dict(compilers or {}), dict(replays or {})

    def load(self) -> ModuleType:
        __import__(self.module)
        return sys.modules[self.module]


def table(*, search: bool = False) -> dict[str, Adapter]:
    """By name. Reading entry points takes 30 ms, so that happens only with `search`."""
    global _is_complete
    if not _table:
        # Ours are entry points too, but a checkout on PYTHONPATH has no installed metadata.
        ours = vars(__import__("kernelcache._adapters", fromlist=["*"])).values()
        found = [adapter for adapter in ours if isinstance(adapter, Adapter)]
        if os.environ.get(RESOLVED):
            import json

            found += [Adapter(**fields) for fields in json.loads(os.environ[RESOLVED])]
        _table.update({adapter.name: adapter for adapter in found})
    if search and not _is_complete:
        _is_complete = True
        if RESOLVED not in os.environ and any(map(_has_adapters, sys.path)):
            _read_entry_points()
    return _table


def _has_adapters(folder: str) -> bool:
    """Whether another package there names our group. This spares `enable()` those 30 ms."""
    for name in os.listdir(folder or ".") if os.access(f"{folder or '.'}/", os.R_OK) else ():
        path = os.path.join(folder, name, "entry_points.txt")
        is_other = name.endswith("-info") and not name.startswith("kernelcache-")
        if is_other and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                if GROUP.encode() in file.read():
                    return True
    return False


def _read_entry_points() -> None:
    from importlib.metadata import entry_points

    from kernelcache._host.messages import warn_once
    from kernelcache._model.errors import cause

    for point in entry_points(group=GROUP):
        try:
            adapter = point.load()
            if not isinstance(adapter, Adapter):
                raise TypeError("it is not a kernelcache.adapter.Adapter")
            _table.setdefault(adapter.name, adapter)
        except (Exception, SystemExit) as error:
            warn_once(
                ("adapter", point.name),
                f"the adapter {point.name} ({point.value}) does not load ({cause(error)}), so "
                "its compiles are not cached. Reinstall or remove its package.",
            )


def resolved() -> str:
    """The value of RESOLVED for child processes."""
    import json

    found = table(search=True).values()
    return json.dumps([vars(one) for one in found if not one.module.startswith("kernelcache.")])


def named(word: str) -> str | None:
    """The name of the adapter that a user means by `word`."""
    word = word.lower().replace("-", "_").replace(".", "_")
    for search in (False, True):
        for adapter in table(search=search).values():
            if word in (adapter.name.lower().replace("-", "_"), *adapter.aliases):
                return adapter.name
    return None


def mark_as_hook(hook: object, original: object) -> None:
    """So that `functions.unhooked` looks behind it, and it is not taken for a monkeypatch."""
    vars(hook).update(__wrapped__=original, _kernelcache_hook=original)
