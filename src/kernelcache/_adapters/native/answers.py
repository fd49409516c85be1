"""Keeps what was found out about a toolchain, such as its version, where no kernel is compiled.

So a hit starts no compiler to ask, and a host without one can use the recorded answer.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from kernelcache._engine.compiles import serve
from kernelcache._engine.lookup import Lookup
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.entry import SOURCES
from kernelcache._model.explain import ABSENT
from kernelcache._model.key import to_json
from kernelcache.adapter import Artifact, Compile, Inputs, Output


class Question(Compile[Any]):
    """A subclass writes `key` and `find`. The answer is JSON data."""

    def find(self, inputs: Inputs) -> Any:
        raise NotImplementedError

    def ask(self) -> tuple[Any, Manifest]:
        """The answer, and what it depends on."""
        # The lookup is never entered, so it has no event.
        self._lookup = Lookup(self.op, self.dsl, apart=True)
        return serve(self._lookup, self, compiles=False), self._lookup.manifest

    def build(self, out: Output, inputs: Inputs) -> Any:
        answer = self.find(inputs)
        # What is found while the toolchain is absent must not hide the recorded answer.
        if ABSENT not in self._lookup.reason:
            out.add("answer", to_json(answer).encode())
            out.kind = SOURCES
        return answer

    def load(self, artifact: Artifact) -> Any:
        return json.loads(artifact["answer"])


class _OfProgram(Question):
    def __init__(self, dsl: str, op: str, program: str, run: Callable[[], Any]) -> None:
        self.dsl, self.op, self._program, self._run = dsl, op, program, run

    def key(self, inputs: Inputs) -> None:
        inputs.program(self._program)

    def find(self, inputs: Inputs) -> Any:
        return self._run()


def of_program(dsl: str, question: str, program: str, run: Callable[[], Any]) -> Any:
    """What `run` returns, which may depend on `program` only."""
    return _OfProgram(dsl, question, program, run).ask()[0]
