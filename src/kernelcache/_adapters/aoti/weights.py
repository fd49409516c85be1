"""A model's weights. They are inputs, and are cut out of what is stored: a hit has them anyway."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._inductor import config

from kernelcache._adapters.aoti.exported import of_tensor, refused
from kernelcache.adapter import digest

# Inductor may write a small tensor's values into the code, and never those of a larger one.
_SMALL = 1024
# An offset in the stored part of a file, and the name of the weight that was cut out there.
Cut = tuple[int, str]


def _bytes_of(tensor: Any) -> memoryview:
    """Its whole storage, as AOTInductor writes it."""
    storage = tensor.untyped_storage().cpu()
    array: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    array.storage = storage  # which must live as long
    return memoryview(array).cast("B") if storage.nbytes() else memoryview(b"")


def _content(tensor: Any) -> str:
    has_values = not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))
    return digest(_bytes_of(tensor)) if has_values else ""


def _are_packaged() -> bool:
    options = ("in_so", "on_disk", "on_disk_format")
    return any(getattr(config.aot_inductor, f"package_constants_{one}", None) for one in options)


class Weights:
    """The parameters, buffers and constants of a graph, by name."""

    def __init__(self, module: Any) -> None:
        self.tensors = dict(module.named_parameters(remove_duplicate=False))
        self.tensors |= module.named_buffers(remove_duplicate=False)
        replaceable = set() if _are_packaged() or config.freezing else set(self.tensors)
        for path, graph in module.named_modules():
            if isinstance(graph, torch.fx.GraphModule):
                for node in graph.graph.find_nodes(op="get_attr"):
                    value = torch.fx.graph_module._get_attr(graph, node.target)
                    if isinstance(value, torch.Tensor):
                        self.tensors[".".join(filter(None, (path, node.target)))] = value
                    elif not isinstance(value, torch.fx.GraphModule):
                        raise refused(f"its graph holds a {type(value).__name__}")
        self.layouts = {name: of_tensor(tensor) for name, tensor in self.tensors.items()}
        counted = [
            name
            for name, tensor in self.tensors.items()
            if name not in replaceable or tensor.numel() <= _SMALL
        ]
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
            found = pool.map(_content, map(self.tensors.get, counted))
            self.contents = dict(zip(counted, found, strict=True))
        self._names = {content: name for name, content in self.contents.items() if content}

    def states(self) -> dict[str, str]:
        """Inductor keeps one copy of tensors that share their storage."""
        first: dict[int, str] = {}
        found = {}
        for name, tensor in self.tensors.items():
            owner = first.setdefault(torch._C._storage_id(tensor), name)
            found[name] = digest([self.layouts[name], owner, self.contents.get(name)])[:16]
        return found

    def name_of(self, tensor: Any) -> str | None:
        """Of a weight with the same storage. The compile may have copied it."""
        return None if tensor.is_mkldnn else self._names.get(_content(tensor))

    def name_of_pickled(self, value: Any, properties: Any) -> str:
        """Raises Uncacheable. `value` may be a copy, and `properties` are of the weight itself.

        Equal values are not enough: the package would make two buffers of zeros share memory.
        """
        place = properties.storage_ptr, properties.shape, properties.stride, properties.offset
        for name, own in self.tensors.items():
            here = own.untyped_storage().data_ptr(), own.shape, own.stride(), own.storage_offset()
            is_it = here == place and own.dtype == value.dtype
            if is_it and self.contents.get(name) == _content(value):
                return str(name)
        raise refused("the compile changed a weight that the package holds as a pickle")

    def cut_from(self, path: str, names: Sequence[str]) -> tuple[bytes, list[Cut]]:
        """A file without these weights, which it holds in this order if at all."""
        kept, cuts, position, size = [], [], 0, 0
        with open(path, "rb") as file:
            if not names or os.fstat(file.fileno()).st_size == 0:
                return file.read(), []
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                for name in names:
                    weight = _bytes_of(self.tensors[name])
                    if (start := data.find(weight, position)) < 0:
                        break
                    kept.append(data[position:start])
                    size, position = size + start - position, start + len(weight)
                    cuts.append((size, name))
                return b"".join([*kept, data[position:]]), cuts

    def put_back(self, kept: bytes, cuts: Sequence[Cut]) -> Iterator[memoryview]:
        position = 0
        for offset, name in cuts:
            yield memoryview(kept)[position:offset]
            yield _bytes_of(self.tensors[name])
            position = offset
        yield memoryview(kept)[position:]
