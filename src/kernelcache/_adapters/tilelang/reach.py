"""What a callback can reach, with one fact for each field, so that a counter stands alone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from kernelcache._core.errors import Unencodable
from kernelcache._sources import bytecode, local_imports, packages
from kernelcache._sources.ambient import Ambient
from kernelcache._sources.values import Values
from kernelcache._sources.walk import Walk


class _Fields(Values):
    def pairs(self, pairs: Iterable[tuple[Any, Any]], step: str = "[{!r}]") -> str:
        keys = []
        for key, value in pairs:
            keys.append(self.describe(key))
            name = self._name + step.format(key if type(key) is str else keys[-1])
            self.walk.bind(self.walk.label(object(), name)[0], value)
        return ", ".join(keys)


class _TensorsByType(_Fields):
    def _object(self, value: Any, place: str) -> str:
        if isinstance(value, torch.Tensor):
            return f"{value.dtype}{tuple(value.shape)}{value.stride()}"
        return super()._object(value, place)


class _CodeOnly(Walk):
    def _source(self, scan: bytecode.Scan, namespace: dict[str, Any], *, was_read: bool) -> None:
        """Nothing reads a callback's file again, so the kernels beside it may be edited."""


class Reach:
    """Raises Unencodable. `home` is the folder of the function's package."""

    def __init__(self, name: str, root: object, *, tensors_by_type: bool = False) -> None:
        walk = _CodeOnly(local_imports.Follower())
        walk.values = (_TensorsByType if tensors_by_type else _Fields)(walk)
        walk.bind(name, root, "code")
        walk.run()
        if problem := walk.problem or local_imports.doubt(walk):
            raise Unencodable(f"the {name} cannot be described: {problem}")
        self.facts = self.raw = walk.facts
        self.names = walk.names
        self.ambient = Ambient(walk.names, walk.strings).facts()
        for package in walk.packages.intersection(packages.BY_VERSION):
            self.ambient[f"package {package}"] = packages.identity(package)
        self.strings = sorted(text for text in walk.strings if "include" in text)
        self.home = next(iter(walk.values._roots), "")
