"""Keeps what was found out about a toolchain, such as its version, as an entry with a manifest.

So a hit starts no compiler to ask, and a host without one can use the recorded answer.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from kernelcache.adapter import Artifact, Cause, Compile, Frame, Inputs, Output, Policy, cached

_QUIETLY = Policy(work="other", report=False, helper=True)


def ask(
    dsl: str, question: str, key: Callable[[Inputs], object], find: Callable[[Inputs], Any]
) -> tuple[Any, Inputs]:
    """What `find` returns, which is JSON data, and all that it depends on."""
    with Frame(question, dsl, _QUIETLY) as frame:
        answer = cached(_Answer(frame, key, find), _QUIETLY, frame)
    (read := Inputs()).include(frame.inputs)
    return answer, read


def of_program(dsl: str, question: str, program: str, run: Callable[[], Any]) -> Any:
    """What `run` returns, which may depend on `program` only."""
    return ask(dsl, question, lambda inputs: inputs.program(program), lambda _: run())[0]


class _Answer(Compile[Any]):
    def __init__(
        self, frame: Frame, key: Callable[[Inputs], object], find: Callable[[Inputs], Any]
    ) -> None:
        self._frame, self._key, self._find = frame, key, find

    def key(self, inputs: Inputs) -> None:
        self._key(inputs)

    def build(self, out: Output, inputs: Inputs) -> Any:
        answer = self._find(inputs)
        # What is found while the toolchain is absent must not hide the recorded answer.
        if self._frame.explanation().cause != Cause.NO_TOOLCHAIN:
            out.add("answer", json.dumps(answer).encode())
        return answer

    def load(self, artifact: Artifact) -> Any:
        return json.loads(artifact["answer"])
