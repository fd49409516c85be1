"""Keeps what was found out about a toolchain, such as its version, where no kernel is compiled.

So a hit starts no compiler to ask, and a host without one can use the recorded answer.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from kernelcache._inputs.manifest import Manifest
from kernelcache._model.key import to_json
from kernelcache.adapter import Artifact, Cause, Compile, Frame, Inputs, Output, Policy, cached

_QUIETLY = Policy(work="other", report=False, helper=True)


class Question(Compile[Any]):
    """A subclass writes `key` and `find`. The answer is JSON data."""

    def find(self, inputs: Inputs) -> Any:
        raise NotImplementedError

    def ask(self) -> tuple[Any, Manifest]:
        """The answer, and what it depends on."""
        self._frame = Frame(self.op, self.dsl, _QUIETLY)
        with self._frame:
            return cached(self, _QUIETLY, self._frame), self._frame.inputs

    def build(self, out: Output, inputs: Inputs) -> Any:
        answer = self.find(inputs)
        # What is found while the toolchain is absent must not hide the recorded answer.
        if self._frame.explanation().cause != Cause.NO_TOOLCHAIN:
            out.add("answer", to_json(answer).encode())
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
