"""One graph in either of torch's graph caches: Inductor's, or AOTAutograd's above it."""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernelcache._adapters.inductor import cpp, described, dynamo, mega_cache, stamps
from kernelcache._adapters.inductor.stamps import Stamp
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import settings
from kernelcache._model.errors import cause
from kernelcache.adapter import Artifact, Compile, Inputs, Miss, Output, SplitLookup, Uncacheable

# torch's object, and its pickle.
Candidate = tuple[Any, bytes]

_STAMP, _PICKLE = "_kernelcache_stamp", "pickle"


class Graph(Compile[Candidate]):
    """Each set of shape guards is a variant of torch's key. torch still checks the guards."""

    def __init__(self, cache: Any, *, is_backward: bool = False) -> None:
        self.cache, self.is_autograd = cache, cache.__name__ == "AOTAutogradCache"
        kind = "autograd of " if self.is_autograd else "backward of " if is_backward else ""
        self.op = kind + dynamo.function_name()
        self.dsl = "aot_autograd" if self.is_autograd else "inductor"
        self.lookup = SplitLookup(self.op, self.dsl)
        self.torch_key = ""
        # What torch hashed. There is none where AOTAutograd's entry names this graph by its key.
        self.details: Any = None
        # The custom ops that AOTAutograd met while tracing, as in a backward formula.
        self.traced_ops: set[str] = set()
        self.is_found = False
        self._stamp: Stamp = {}
        self._ours: Candidate | None = None
        self._theirs: tuple[Any, bytes, int] | None = None
        self._made: tuple[Any, bytes] = (None, b"")
        self._holds: Callable[[str], bool] = bool
        self._sizes: list[int] = []
        self._observed = contextlib.ExitStack()

    def key(self, inputs: Inputs) -> None:
        inputs.value("traced graph", self.torch_key.encode())
        if self.details is not None:
            self._stamp = stamps.of_graph(self.details, is_autograd=self.is_autograd)
        if unknown := self._unknown_in(self._stamp):
            raise Uncacheable(f"what {unknown} does in a trace cannot be read", quiet=True)

    def _unknown_in(self, stamp: Stamp) -> str:
        return stamps.unknown_in(stamp, is_autograd=self.is_autograd)

    def describe(self) -> Mapping[str, str]:
        return described.describe(self.details) if self.details is not None else {}

    def load(self, artifact: Artifact) -> Candidate:
        guards, sizes = artifact.meta["guards"], artifact.meta["sizes"]
        if changes := self._changes(artifact.meta["stamp"]):
            raise Miss(changes)
        if guards and not self._holds(guards):
            raise Miss(f"dynamic sizes were {sizes}, now {self._sizes}, which need other code")
        content = artifact[_PICKLE]
        return pickle.loads(content), content

    def build(self, out: Output, inputs: Inputs) -> Candidate:
        entry, content = self._made
        stamp, guards = getattr(entry, _STAMP, None), entry.guards_expr or ""
        if stamp is not None and not self._unknown_in(stamp):
            out.add(_PICKLE, content)
            out.meta |= {"guards": guards, "sizes": self._sizes, "stamp": stamp}
            inputs.value("variant", [guards, stamp])
        return entry, content

    def find(self, key: str, evaluate: Any, hints: list[int], *, lock: bool) -> None:
        """Asks our cache, before torch looks through the candidates."""
        self.torch_key, self._sizes = key, [one for one in hints if type(one) is int]
        self._holds = lambda guards: bool(evaluate(guards, hints))
        with contextlib.suppress(Miss):
            self._ours = self.lookup.get(self, lock=lock)
        self._holds = bool  # this object may outlive the compile, and must not keep its tensors

    def begin_trace(self) -> None:
        """Dynamo has run all other code of the user's already, so only these need observing."""
        if self.details is not None and any(self._stamp.values()):
            self._observed.enter_context(stamps.tracing(self._stamp, self.details))

    def end_trace(self) -> None:
        self._observed.close()

    def ours(self) -> Candidate | None:
        return self._ours

    def usable(self, theirs: Iterator[Any], *, is_in_folder: bool) -> Iterator[Any]:
        """A candidate of torch's starts with its object. The rest differs between releases."""
        if not settings().recompile:
            yield from (one for one in theirs if self._is_usable(one[0], is_in_folder))

    def _is_usable(self, entry: Any, is_in_folder: bool) -> bool:
        """What the user has handed to torch is used as without us, unless it is known stale."""
        stamp, is_given = getattr(entry, _STAMP, None), mega_cache.is_loaded or not is_in_folder
        if stamp is None:
            return is_given or not any(self._stamp.values())
        try:
            is_sure = is_given or not self._unknown_in(stamp)
            return is_sure and not self._changes(stamp)
        except Exception:
            return False

    def _changes(self, stamp: Stamp) -> str:
        return stamps.changes(stamp, self._stamp, is_autograd=self.is_autograd)

    def found(self, entry: Any, content: bytes) -> None:
        """torch has chosen a candidate. Afterwards both caches have it."""
        self.is_found = True
        if self._ours is not None and entry is self._ours[0]:
            # Servers look there by themselves at their next start.
            with contextlib.suppress(OSError):
                self.cache._write_to_local_cache(self.torch_key, content)
        else:
            self.lookup.found_elsewhere("from torch's own cache")
            self._theirs = entry, content, cpp.not_torchs
        self._ours = None

    def refused(self) -> None:
        """torch could not use what it had chosen, if anything."""
        self._theirs = None

    def keep_theirs(self) -> None:
        """Once torch has loaded a graph from its own cache, we store that too."""
        if self._theirs is None:
            return
        (entry, content, earlier), self._theirs = self._theirs, None
        # With no stamp, nobody knows which custom ops it was traced with. That it was made for
        # this CPU shows only in torch having its C++ kernels, whose names hold the flags.
        is_sure = not self._may_hold_users_code(entry) and cpp.not_torchs == earlier
        if not hasattr(entry, _STAMP) and is_sure:
            self.stamp(entry)
        times = ("_time_taken_ns", "forward_time_taken_ns")
        self.store(entry, content, sum(getattr(entry, name, 0) or 0 for name in times) / 1e6)

    def _may_hold_users_code(self, entry: Any) -> bool:
        if self.is_autograd or self.details is not None:
            return any(self._stamp.values())
        namespaces = re.findall(r"torch\.ops\.(\w+)\.", entry.source_code)
        return any(stamps.is_custom(f"{namespace}::") for namespace in namespaces)

    def stamp(self, entry: Any) -> None:
        """An attribute of plain data, so torch can read the pickle without us."""
        self.end_trace()
        halves = [getattr(entry, name, None) for name in ("compiled_fw", "compiled_bw")]
        graphs = [entry, *(getattr(half, "result", None) for half in halves)]
        try:
            stamp = stamps.of_code(getattr(graph, "source_code", "") for graph in graphs)
            stamp |= {part: dict(found) for part, found in self._stamp.items()}
            late = stamps.of_ops(sorted(self.traced_ops), is_autograd=self.is_autograd)
            stamp["ops"] = late | stamp.get("ops", {})
            stamp["reads"] = stamps.read_by_lowerings | stamp.get("reads", {})
            setattr(entry, _STAMP, {part: found for part, found in stamp.items() if found})
        except Exception as error:
            warn_once(("unstorable", self.op), f"{self.op} is not stored ({cause(error)}).")

    def store(self, entry: Any, content: bytes, cost_ms: float = 0.0) -> None:
        self._made = entry, content
        self.lookup.put(self, cost_ms)
        self._made = None, b""
