"""What the tunings of Inductor have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import codecache, config

from kernelcache._adapters.inductor.beyond_key import host
from kernelcache.adapter import Inputs, Tuner, is_on


def is_wanted() -> bool:
    return is_on("inductor") and config.autotune_local_cache and not config.force_disable_caches


class InductorTuner(Tuner[Any]):
    """`may_talk` says that a candidate may hold a collective. A subclass writes `search`."""

    dsl, may_talk = "inductor", False

    def __init__(self, name: str, subject: str, arguments: Mapping[str, object]) -> None:
        self.name, self.subject, self._arguments = name, subject, arguments

    def key(self, inputs: Inputs) -> None:
        inputs.values(self._arguments)
        inputs.value("compiler torch", codecache.torch_key(), shown=str(torch.__version__))
        if self.is_on_gpu:
            host.add_triton(inputs)
        else:
            inputs.cpu()
            inputs.value("CPU threads", torch.get_num_threads())

    def has_hooks(self) -> bool:
        return self.may_talk
