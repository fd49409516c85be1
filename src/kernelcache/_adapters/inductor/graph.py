"""One graph in either of torch's graph caches: Inductor's, or AOTAutograd's above it.

torch's key is a hint and no proof, so we add what it misses. The same goes into torch's pickle, as
our proof. Of what torch's own caches supply, we store only a graph whose proof holds.
"""

from __future__ import annotations

import contextlib
import pickle
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernelcache._adapters.inductor import described, dynamo, mega_cache
from kernelcache._adapters.inductor.beyond_key.sources import Sources, generated_code
from kernelcache.adapter import (
    Artifact,
    Cause,
    Compile,
    Inputs,
    Miss,
    Output,
    Reason,
    SplitLookup,
    Uncacheable,
    cause,
    debuggers,
    has_several_ranks,
    is_bundling,
    settings,
    warn_once,
)

# torch's object, and its pickle.
Candidate = tuple[Any, bytes]

# Plain data, so that torch can read the pickle without us: {"key": the digest of our key,
# "inputs": the saved manifest, "graphs": what names the graphs below an AOTAutograd entry}.
_PROOF = "_kernelcache_proof"
_PICKLE = "pickle"
# A real key starts with this. Where `aot_compile` has none, torch uses `random.random()`, which
# is the same for different graphs once the program has seeded it.
_AUTOGRAD_PREFIX = "a"


def proven_key(entry: Any) -> str:
    """The digest of what we added to torch's key for it, or "" if nobody may use it again."""
    return str(getattr(entry, _PROOF, {}).get("key", ""))


def _code_in(entry: Any) -> list[str]:
    """Without the comments, which hold paths, addresses and the graph's number in its process."""
    return [re.sub(r"(#|// ).*", "", source) for source in generated_code(entry)]


class Graph(Compile[Candidate]):
    """Each set of shape guards is a variant of the key."""

    def __init__(self, cache: Any, sources: Sources, *, is_backward: bool = False) -> None:
        self.cache, self.sources, self.is_autograd = cache, sources, sources.is_autograd
        kind = "autograd of " if self.is_autograd else "backward of " if is_backward else ""
        self.op = kind + dynamo.function_name()
        self.dsl = "aot_autograd" if self.is_autograd else "inductor"
        self.lookup = SplitLookup(self.op, self.dsl)
        self.torch_key = ""
        # What torch hashed. There is none where AOTAutograd's entry names this graph by its key.
        self.details: Any = None
        self.is_found = False
        self._theirs: Candidate | None = None
        self._made: Candidate = (None, b"")
        self._holds: Callable[[str], bool] = bool
        self._sizes: list[int] = []
        # With KERNELCACHE_VERIFY: the entry that was passed over, and the keys of its graphs.
        self._to_verify: tuple[Artifact, list[str]] | None = None

    def key(self, inputs: Inputs) -> None:
        inputs.value("traced graph or a setting in torch's key", self.torch_key.encode())
        try:
            if self.is_autograd and not self.torch_key.startswith(_AUTOGRAD_PREFIX):
                raise Uncacheable("torch has no key for it, and drew one at random", quiet=True)
            self.sources.add_to_key(inputs, self.torch_key, self.details)
        except Uncacheable as error:
            self._refuse(str(error))
            raise

    def _refuse(self, why: str) -> None:
        """A cached compile around this one cannot be sure of its inputs either."""
        self.lookup.frame.refuse(Reason(Cause.NO_SHORTCUT, why))
        self.lookup.frame.refuse(why, quiet=True)

    def describe(self) -> Mapping[str, str]:
        return described.describe(self.details) if self.details is not None else {}

    def load(self, artifact: Artifact) -> Candidate:
        guards, sizes = artifact.meta["guards"], artifact.meta["sizes"]
        if guards and not self._holds(guards):
            raise Miss(f"dynamic sizes were {sizes}, now {self._sizes}, which need other code")
        if self._is_watched():
            raise Miss("a debugger or coverage is attached, and the compile runs outside code")
        if self._is_verified():
            self._to_verify = artifact, artifact.meta["graphs"]
            raise Miss("KERNELCACHE_VERIFY is set")
        if self._is_bucket():
            raise Miss("DDP needs a trace of each bucket whenever Dynamo traces")
        content = artifact[_PICKLE]
        return pickle.loads(content), content

    def build(self, out: Output, inputs: Inputs) -> Candidate:
        entry, content = self._made
        proof, guards = getattr(entry, _PROOF), entry.guards_expr or ""
        if changes := inputs.restore(proof["inputs"]):
            self.lookup.frame.refuse(f"not stored: during the compile, {changes}", quiet=True)
        else:
            out.add(_PICKLE, content)
            out.meta |= {"guards": guards, "sizes": self._sizes, "graphs": list(proof["graphs"])}
            inputs.value("variant", guards)
        return self._made

    def find(self, key: str, evaluate: Any, hints: list[int]) -> Candidate | None:
        """Asks our cache, before torch looks through its own."""
        self.torch_key, self._sizes = key, [one for one in hints if type(one) is int]
        self._holds = lambda guards: bool(evaluate(guards, hints))
        # Ranks may talk to each other while they compile, so none may wait for another.
        lock = self.details is not None and not self.is_autograd and not has_several_ranks()
        try:
            return self._use(self.lookup.get(self, lock=lock))
        except Miss:
            return None
        finally:
            self._holds = bool  # this object may outlive the compile, and must not keep its tensors

    def _use(self, ours: Candidate) -> Candidate:
        self.is_found = True
        self.sources.use(getattr(ours[0], _PROOF)["graphs"])
        # Servers look in torch's folder by themselves at their next start.
        with contextlib.suppress(OSError):
            self.cache._write_to_local_cache(self.torch_key, ours[1])
        return ours

    def _is_bucket(self) -> bool:
        return self.is_autograd and dynamo.is_in_a_bucket()

    def _is_watched(self) -> bool:
        return self._may_run_outside_code() and debuggers.attached()

    def _is_verified(self) -> bool:
        return settings().verify and (self.is_autograd or self._may_run_outside_code())

    def _may_run_outside_code(self) -> bool:
        may_work = self.is_autograd or settings().on_compile != "error"
        return self.sources.has_outside_code and may_work

    def usable(self, theirs: Iterator[Any], *, is_remote: bool) -> Iterator[Any]:
        """A candidate of torch's starts with its object. The rest differs between releases."""
        is_given = is_remote or self.torch_key in mega_cache.keys
        must_work = settings().recompile or self._is_verified() or self._is_bucket()
        if not must_work and not self._is_watched():
            yield from (one for one in theirs if self._is_usable(one[0], is_given))

    def _is_usable(self, entry: Any, is_given: bool) -> bool:
        """What the user has handed to torch is used as without us, unless it is known stale."""
        proof = getattr(entry, _PROOF, None)
        if proof is not None:
            # Where we cannot follow some code, a trace is cheap. A compile at each start is not.
            is_sure = is_given or not self.is_autograd or not self.sources.doubt
            is_same = proof["key"] and proof["key"] == self.sources.digest
            return bool(is_sure and is_same and not Inputs().restore(proof["inputs"]))
        if is_bundling():
            return False
        reason = self.lookup.reason
        is_stale = not self.sources.is_plain or bool(reason and reason.changes)
        return is_given or not (is_stale or self.is_autograd or has_several_ranks())

    def found_by_torch(self, entry: Any, content: bytes) -> None:
        self.is_found = True
        self.lookup.found_elsewhere("from torch's own cache")
        if proof := getattr(entry, _PROOF, None):
            self.sources.use(proof["graphs"])
            self._theirs = entry, content

    def refused(self) -> None:
        """torch could not use what was found, if anything."""
        self._theirs = None

    def end(self) -> None:
        """torch has loaded or compiled the graph. A backward pass may compile later."""
        if self._theirs is not None:
            (entry, content), self._theirs = self._theirs, None
            self.store(entry, content)
        self._verify(self.sources.graph_keys)

    def prove(self, entry: Any) -> None:
        """Before torch pickles it. A graph that nobody may use again gets a proof that fails."""
        proof: dict[str, Any] = {"key": "", "inputs": b"", "graphs": {}}
        try:
            proof["graphs"], proof["inputs"] = self.sources.of_result(entry)
            proof["key"] = self.sources.digest
        except Uncacheable as error:
            self._refuse(str(error))
            if not self.is_autograd and not error.quiet:
                warn_once(str(error), f"the graph of {self.op} is not stored: {error}.")
        except Exception as error:
            warn_once(("unstorable", self.op), f"{self.op} is not stored ({cause(error)}).")
            self._refuse(cause(error))
        setattr(entry, _PROOF, proof)
        self._verify(list(proof["graphs"]), entry if proof["key"] else None)

    def store(self, entry: Any, content: bytes) -> None:
        if getattr(entry, _PROOF)["key"] and not self.sources.doubt:
            self._made = entry, content
            self.lookup.put(self)
            self._made = None, b""

    def _verify(self, keys: list[str], whole: Any = None) -> None:
        """A trace is right if it leads to the same graphs: first the forward one, then both.

        `whole` is the finished entry. If it holds generated code, that must be the same too.
        """
        if self._to_verify is not None and (keys or whole is not None):
            stored, expected = self._to_verify
            agrees = keys == (expected[: len(keys)] if whole is None else expected)
            if agrees and not keys:
                agrees = _code_in(whole) == _code_in(pickle.loads(stored[_PICKLE]))
            self.lookup.verified(stored, agrees=agrees)
            if not agrees:
                self._to_verify = None
                shutil.rmtree(self.cache._get_tmp_dir_for_key(self.torch_key), ignore_errors=True)
