"""Answers a program's questions about a GPU that is not there, from its profile.

`kernelcache run --compile-only` and the workers of `precompile` pass the profile in a variable.
"""

from __future__ import annotations

import functools
import os

from kernelcache._host import imports, target
from kernelcache._host.environment import DEVICE


@functools.cache
def install() -> None:
    """It imports nothing more until a library that may ask is imported."""

    def after(module: str, name: str) -> None:
        def patch(library: object) -> None:
            from kernelcache._engine import hooks
            from kernelcache._jobs.stand_in import libraries

            hooks.guarded("GPU stand-in", getattr(libraries, name), library)

        imports.when_imported(module, patch)

    if DEVICE not in os.environ:  # a job that is being recorded
        after("cutlass.utils.hardware_info", "record_clusters")
        return
    target.stand_in, target.stand_in_for_triton = _model, _for_triton
    after("torch.cuda", "answer_torch")
    after("cuda.bindings.driver", "answer_driver")
    after("cuda.bindings.runtime", "answer_runtime")
    after("cutlass.utils.hardware_info", "answer_hardware_info")


def _for_triton() -> dict[str, object]:
    from kernelcache._jobs.stand_in import libraries

    return libraries.for_triton()


def _model(queries: set[str]) -> str | None:
    from kernelcache._jobs.stand_in import answers

    return answers.model(queries)
