"""What an entry holds. Its two payloads are pickles, and the second is read only if the first fits.

`conditions`  the facts with their states, and the arguments of Dynamo's guards
`result`      the frame's new bytecode, and what the trace leaves behind

Dynamo adds globals with numbered names, such as `__resume_at_8_3`. The pickles have tokens in
their place, and each process gives them new names. `meta` has the start of each name, and what
names each graph: see `graphs.Ticket`.
"""

from __future__ import annotations

from types import CodeType
from typing import Any, NamedTuple

from kernelcache._adapters.dynamo.buckets import Split
from kernelcache._adapters.dynamo.facts import Fact
from kernelcache._adapters.dynamo.recording import GuardSources

CONDITIONS, RESULT = "conditions", "result"
# The first item of a token: an added global's name, code that a fact found, resumed code, or the
# globals of a module (with no name, those of the frame).
NAME, CODE, RESUMED, SCOPE = "name", "code", "resumed", "scope"


class Conditions(NamedTuple):
    # Globals for Dynamo's sources: a module by its name, or its dict. None is the builtins.
    modules: dict[str, str]
    scopes: dict[str, str | None]
    words: frozenset[Any]
    facts: list[Fact]
    states: list[Any]
    # See `Describer.parts`.
    parts: dict[str, set[str]]
    guards: GuardSources
    # For the code that goes on after each graph break: its line from the frame's first, and the
    # other arguments that make it.
    resumes: list[tuple[int, tuple[Any, ...]]]
    # The places of the tensors and modules that the trace marked as static.
    static: list[Any]


class TraceResult(NamedTuple):
    code: CodeType
    # By global: a "function", its "code" or a "maker" that takes a closure, and which resume.
    resumes: dict[str, tuple[str, int]]
    # By global, in the order of the graphs in `meta`: how DDP has split it, if it has.
    graphs: dict[str, Split | None]
    seen_sizes: dict[str, Any]
    # What the trace added to torch's counters, which tests and tools read.
    counters: dict[str, dict[str, int]]
