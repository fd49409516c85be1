"""`jit_cache` in the place of a library's own caching decorator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from kernelcache._functions.decorator import Cached
from kernelcache._inputs.python import Recipe
from kernelcache._model.fast_path import careful


class LibraryCache(Cached):
    """`wrapper()` gives the decorated function. Override `call` to follow the library's switches.

    The function was written for another cache. So its user gets no advice, an argument that has no
    encoding costs only the shortcut, and a candidate's failure is stored. While `is_unusual()` is
    true, even a memory hit goes through `call`.
    """

    is_foreign = True

    def __init__(
        self, function: Callable[..., Any], is_unusual: Callable[[], object] | None = None
    ) -> None:
        super().__init__(Recipe(function, (), True, None), None)
        if is_unusual is not None:
            self.is_careful = lambda: careful.get() or is_unusual()

    def depend_on(self, sources: Iterable[str]) -> None:
        """Like `jit_cache(sources=...)`, for the calls from now on."""
        self.recipe.sources = tuple(sources)
