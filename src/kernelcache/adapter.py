"""The interface for caching another compiler. See docs/adapters.md."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernelcache._engine.ahead import missing as missing
    from kernelcache._engine.ahead import prefetch as prefetch
    from kernelcache._engine.attempt import cached as cached
    from kernelcache._engine.attempt import peek as peek
    from kernelcache._engine.compile import Artifact as Artifact
    from kernelcache._engine.compile import Compile as Compile
    from kernelcache._engine.compile import Output as Output
    from kernelcache._engine.compile import Policy as Policy
    from kernelcache._engine.failures import is_hosts_fault as is_hosts_fault
    from kernelcache._engine.frame import Frame as Frame
    from kernelcache._engine.frame import InWorker as InWorker
    from kernelcache._engine.frame import Trial as Trial
    from kernelcache._engine.frame import current_trial as current_trial
    from kernelcache._engine.frame import enclosing as enclosing
    from kernelcache._engine.frame import is_instrumented as is_instrumented
    from kernelcache._engine.hooks import FirstUse as FirstUse
    from kernelcache._engine.hooks import is_on as is_on
    from kernelcache._engine.hooks import rebind as rebind
    from kernelcache._engine.hooks import require as require
    from kernelcache._engine.hooks import step_aside as step_aside
    from kernelcache._engine.hooks import when_imported as when_imported
    from kernelcache._engine.hooks import wrap as wrap
    from kernelcache._engine.inheritance import for_children as for_children
    from kernelcache._engine.inheritance import with_settings as with_settings
    from kernelcache._engine.split import SplitLookup as SplitLookup
    from kernelcache._engine.split import get as get
    from kernelcache._engine.split import put as put
    from kernelcache._engine.waiting import is_ahead as is_ahead
    from kernelcache._engine.workers import pool as pool
    from kernelcache._functions.decorator import LibraryCache as LibraryCache
    from kernelcache._functions.shortcut import name_of as name_of
    from kernelcache._functions.unchanged import Tracer as Tracer
    from kernelcache._functions.unchanged import shortcut as shortcut
    from kernelcache._host import copies as copies
    from kernelcache._host import debuggers as debuggers
    from kernelcache._host import functions as functions
    from kernelcache._host import outlines as outlines
    from kernelcache._host import switches as switches
    from kernelcache._host import target as target
    from kernelcache._host.adapters import Adapter as Adapter
    from kernelcache._host.adapters import mark_as_hook as mark_as_hook
    from kernelcache._host.capacity import process_count as process_count
    from kernelcache._host.collector import collector_paused as collector_paused
    from kernelcache._host.environment import is_bundling as is_bundling
    from kernelcache._host.environment import redacted as redacted
    from kernelcache._host.environment import snapshot as snapshot
    from kernelcache._host.memory_file import memory_file as memory_file
    from kernelcache._host.memory_file import path_for_loader as path_for_loader
    from kernelcache._host.messages import tolerated as tolerated
    from kernelcache._host.messages import warn_once as warn_once
    from kernelcache._host.modes import compile_only_mode as compile_only_mode
    from kernelcache._host.modes import is_compile_only as is_compile_only
    from kernelcache._host.ranks import collectives_begun as collectives_begun
    from kernelcache._host.ranks import has_several_ranks as has_several_ranks
    from kernelcache._host.ranks import torchs_groups as torchs_groups
    from kernelcache._host.releases import may_run as may_run
    from kernelcache._host.settings.config import on_change as on_change
    from kernelcache._host.settings.config import override as override
    from kernelcache._host.settings.config import setting as setting
    from kernelcache._host.settings.config import settings as settings
    from kernelcache._host.tables import Tables as Tables
    from kernelcache._inputs.files import code_digest as code_digest
    from kernelcache._inputs.files.digests import remembered as remembered
    from kernelcache._inputs.files.executables import FORCE_LAUNCHERS as FORCE_LAUNCHERS
    from kernelcache._inputs.files.executables import real_nvcc as real_nvcc
    from kernelcache._inputs.files.packages import is_library as is_library
    from kernelcache._inputs.inputs import Inputs as Inputs
    from kernelcache._inputs.kinds import Input as Input
    from kernelcache._inputs.kinds import Kind as Kind
    from kernelcache._inputs.kinds import Origin as Origin
    from kernelcache._inputs.places import find as find
    from kernelcache._inputs.places import place_of as place_of
    from kernelcache._inputs.python import Text as Text
    from kernelcache._inputs.python import dict_versions as dict_versions
    from kernelcache._inputs.python import scan_as as scan_as
    from kernelcache._inputs.python.internals import is_plain_object as is_plain_object
    from kernelcache._inputs.python.reachable import PythonInputs as PythonInputs
    from kernelcache._inputs.reference import copies_of as copies_of
    from kernelcache._inputs.reference import require_copies as require_copies
    from kernelcache._model import lazy as lazy
    from kernelcache._model.decoding import decode as decode
    from kernelcache._model.decoding import resolve as resolve
    from kernelcache._model.decoding import storable as storable
    from kernelcache._model.encoding import encode as encode
    from kernelcache._model.encoding import fields_of as fields_of
    from kernelcache._model.encoding import reference as reference
    from kernelcache._model.encoding import show as show
    from kernelcache._model.errors import CompileForbidden as CompileForbidden
    from kernelcache._model.errors import Miss as Miss
    from kernelcache._model.errors import Uncacheable as Uncacheable
    from kernelcache._model.errors import Unsupported as Unsupported
    from kernelcache._model.errors import cause as cause
    from kernelcache._model.key import ARGUMENT as ARGUMENT
    from kernelcache._model.key import digest as digest
    from kernelcache._model.reason import Cause as Cause
    from kernelcache._model.reason import Reason as Reason
    from kernelcache._store.local.extract import unpack as unpack
    from kernelcache._store.local.extract import write_file as write_file
    from kernelcache._tuning.tuner import FULL as FULL
    from kernelcache._tuning.tuner import NOT_KNOWN as NOT_KNOWN
    from kernelcache._tuning.tuner import Candidate as Candidate
    from kernelcache._tuning.tuner import Table as Table
    from kernelcache._tuning.tuner import Tuner as Tuner
    from kernelcache._tuning.tuning import tune as tune

# Each name is imported when it is first used, so that a hit loads little.
_HOMES = {
    "_engine.ahead": "missing prefetch",
    "_engine.attempt": "cached peek",
    "_engine.compile": "Artifact Compile Output Policy",
    "_engine.failures": "is_hosts_fault",
    "_engine.frame": "Frame InWorker Trial current_trial enclosing is_instrumented",
    "_engine.hooks": "FirstUse is_on rebind require step_aside when_imported wrap",
    "_engine.inheritance": "for_children with_settings",
    "_engine.split": "SplitLookup get put",
    "_engine.waiting": "is_ahead",
    "_engine.workers": "pool",
    "_functions.decorator": "LibraryCache",
    "_functions.shortcut": "name_of",
    "_functions.unchanged": "Tracer shortcut",
    "_host": "copies debuggers functions outlines switches target",
    "_host.adapters": "Adapter mark_as_hook",
    "_host.capacity": "process_count",
    "_host.collector": "collector_paused",
    "_host.environment": "is_bundling redacted snapshot",
    "_host.memory_file": "memory_file path_for_loader",
    "_host.messages": "tolerated warn_once",
    "_host.modes": "compile_only_mode is_compile_only",
    "_host.ranks": "collectives_begun has_several_ranks torchs_groups",
    "_host.releases": "may_run",
    "_host.settings.config": "on_change override setting settings",
    "_host.tables": "Tables",
    "_inputs.files": "code_digest",
    "_inputs.files.digests": "remembered",
    "_inputs.files.executables": "FORCE_LAUNCHERS real_nvcc",
    "_inputs.files.packages": "is_library",
    "_inputs.inputs": "Inputs",
    "_inputs.kinds": "Input Kind Origin",
    "_inputs.places": "find place_of",
    "_inputs.python": "Text dict_versions scan_as",
    "_inputs.python.internals": "is_plain_object",
    "_inputs.python.reachable": "PythonInputs",
    "_inputs.reference": "copies_of require_copies",
    "_model.decoding": "decode resolve storable",
    "_model.encoding": "encode fields_of reference show",
    "_model.errors": "CompileForbidden Miss Uncacheable Unsupported cause",
    "_model.key": "ARGUMENT digest",
    "_model": "lazy",
    "_model.reason": "Cause Reason",
    "_store.local.extract": "unpack write_file",
    "_tuning.tuner": "Candidate FULL NOT_KNOWN Table Tuner",
    "_tuning.tuning": "tune",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = __import__(f"kernelcache.{_HOME_OF[name]}", fromlist=[name])
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return __all__
