"""What an adapter gives the engine: a compile, and the policy for it."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from kernelcache._engine.artifact import Artifact, Output
    from kernelcache._host.settings import Settings
    from kernelcache._inputs.inputs import Inputs

_T = TypeVar("_T")


class Compile(Generic[_T]):
    """One request to a compiler. A subclass says what its inputs are, and how to build and load."""

    # The names of the kernel and of its compiler, as events show them.
    op: str
    dsl: str
    # Compiles of one family explain each other's misses. By default it is `dsl` and `op`.
    family = ""
    # Where loaded results stay for this process, if anywhere. Clearing it frees them.
    memory: MutableMapping[Any, Any] | None = None

    def key(self, inputs: Inputs) -> None:
        """Adds the inputs that are known beforehand. If it raises, the compile is not cached."""
        raise NotImplementedError

    def build(self, out: Output, inputs: Inputs) -> _T:
        """Compiles, and returns the result.

        It puts the artifact in `out`, and what it comes to read in `inputs`.
        """
        raise NotImplementedError

    def load(self, artifact: Artifact) -> _T:
        """Makes the result that `build` returned. If it raises, the entry is not used."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, str]:
        """Readable inputs behind a digest in the key. A miss asks for them, for its reason."""
        return {}

    def agrees(self, out: Output, stored: Artifact) -> bool:
        """For `Policy.verify`: whether a new build gave what is stored."""
        return out.payloads() == {name: stored[name] for name in stored.names()}

    def is_own_fault(self, error: Exception) -> bool:
        """For `Policy.remember_failure`: whether the same inputs would fail again, on any host.

        It is not asked about an error that shows a sign of a full disk, a kill or the like.
        """
        return True

    def error_like(self, classes: list[str], text: str) -> Exception | None:
        """A remembered failure, as an error that the library catches. None gives a builtin one."""
        return None


class Policy(NamedTuple):
    """How one compile is to be treated."""

    # What `build` does. Only a compile is forbidden by `no_compile()`, and counts as one.
    work: Literal["compile", "trace", "other"] = "compile"
    # Whether to wait while someone else builds the same. Not where that could deadlock.
    wait: bool = True
    # Without a report there is no event, and the entry is not listed as a kernel.
    report: bool = True
    # A helper, such as a launcher: it keeps its own name in an instrumented call, is not
    # recorded, and may compile where kernels may not.
    helper: bool = False
    # Build even after a hit, compare the two, and drop the entry if they differ.
    verify: bool = False
    # For a candidate of a tuning, store an error as well as a result.
    remember_failure: bool = False
    # In place of those in force, for a library that has a cache folder of its own.
    settings: Settings | None = None


USUAL = Policy()
