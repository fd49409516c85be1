"""The interface for caching another compiler. See docs/adapters.md."""

from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.compiles import Compile, cached
from kernelcache._engine.hooks import is_on, require, wrap
from kernelcache._engine.prefetching import prefetch
from kernelcache._engine.split import SplitLookup, get, put
from kernelcache._host.adapters import Adapter
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import Miss, Uncacheable, Unsupported

__all__ = [
    "Adapter",
    "Artifact",
    "Compile",
    "Inputs",
    "Miss",
    "Output",
    "SplitLookup",
    "Uncacheable",
    "Unsupported",
    "cached",
    "get",
    "is_on",
    "prefetch",
    "put",
    "require",
    "wrap",
]
