"""numba's pickles, made to mean the same in another process.

numba copies a class of the main script into its pickles. A copy of an exception's class is caught
by no `except`, and a copy of a named tuple's class matches no argument.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

from numba.cloudpickle import cloudpickle
from numba.core import environment, serialize

from kernelcache._adapters.numba import sources
from kernelcache.adapter import Uncacheable


class _OverloadPickler(serialize.NumbaPickler):  # type: ignore[misc]
    places: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return (
            self.places.get(id(value))
            if isinstance(value, type) or sources.is_dispatcher(value)
            else None
        )

    def reducer_override(self, value: Any) -> Any:
        if type(value) is environment.Environment:
            # Only object mode reads its globals, and their module may have no name to import.
            return environment._rebuild_env, ("builtins", value.consts, value.env_name)
        if sources.is_dispatcher(value):
            raise Uncacheable("its types name a function that it makes itself", quiet=True)
        return super().reducer_override(value)


def dumps(value: Any, objects: Sequence[Any]) -> bytes:
    """The classes and dispatchers among `objects` are pickled by their places in it."""
    pickler = _OverloadPickler(file := io.BytesIO(), protocol=pickle.HIGHEST_PROTOCOL)
    pickler.places = {id(one): place for place, one in enumerate(objects)}
    pickler.dump(value)
    return file.getvalue()


class _OverloadUnpickler(pickle.Unpickler):
    objects: Sequence[Any]

    def persistent_load(self, place: int) -> Any:
        return self.objects[place]


def loads(data: bytes, objects: Sequence[Any]) -> Any:
    unpickler = _OverloadUnpickler(io.BytesIO(data))
    unpickler.objects = objects
    return unpickler.load()


def copied_classes(data: bytes, objects: Sequence[Any]) -> dict[str, int]:
    """For the pickles inside machine code: the id of each copied class, and its place."""
    places = {id(one): place for place, one in enumerate(objects)}
    copied = {}
    for name, cls in list(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.items()):
        if name.encode() in data:
            if id(cls) not in places:
                raise Uncacheable(f"it makes the class {cls.__name__} as it compiles", quiet=True)
            copied[name] = places[id(cls)]
    return copied


def adopt_classes(copied: dict[str, int], objects: Sequence[Any]) -> None:
    """Makes those copies unpickle as this process's own classes."""
    for name, place in copied.items():
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[name] = objects[place]
