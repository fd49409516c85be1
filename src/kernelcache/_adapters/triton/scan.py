"""What a kernel reaches, as named inputs. Triton's own key misses attributes such as `cfg.N`.

Triton compiles source text by rules of its own, so this reads JIT functions as it does. Any
Python object that they name goes to the scan that all adapters share.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from triton import knobs, language
from triton.runtime import jit

from kernelcache._adapters.triton import attributes, names
from kernelcache._adapters.triton.toolchain import LANGUAGES
from kernelcache.adapter import Inputs, digest, reference

if TYPE_CHECKING:
    from kernelcache.adapter import PythonInputs

_T = TypeVar("_T")
# The inputs that only line numbers depend on start so.
LINE = ("line of ", "code lines of ")

# The name under which the kernel itself is described.
KERNEL = "the kernel"

# Inductor and Helion load generated code under this name, followed by a hash.
_GENERATED = "torch._inductor.runtime.compile_tasks."
_DEF = re.compile(r"\s*def\s")
_MISSING = object()
_ATOMS = {type(None), bool, int, float, str, bytes}


def name_of(function: Any) -> str:
    return _prefix(function) + str(function.__qualname__)


def is_generated(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_GENERATED)


def _prefix(function: Any) -> str:
    return "" if is_generated(function) else reference(function).partition(":")[0] + "."


def _is_tritons(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "triton"


class KernelScan:
    """Call `describe` with each root, and then `finish`."""

    def __init__(self) -> None:
        self.inputs: dict[str, str] = {}
        self._labels: dict[int, str] = {}
        self._pending: list[tuple[str, Any]] = []
        # By id: the functions that a kernel holds as values, so that it can read their attributes.
        self._held: dict[int, Any] = {}
        self._others: dict[str, Any] = {}
        self._bindings: list[str] = []
        self._python: PythonInputs | None = None
        # Whether a function names a global or captured value, as opposed to a module or function.
        self.names_values = False

    def describe(self, name: str, value: Any) -> str:
        """Text that tells `value` from any other, given the inputs that it adds."""
        kind = type(value)
        if kind in _ATOMS:
            return repr(value) if value == value else f"nan {struct.pack('>d', value).hex()}"
        if kind is language.constexpr:
            return f"constexpr({self.describe(name, value.value)})"
        if kind is language.dtype:
            return f"tl.{value}"
        if kind is tuple or kind is list:
            items = ", ".join(self.describe(f"{name}[{i}]", item) for i, item in enumerate(value))
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind.__module__.startswith("triton._C.") and hasattr(kind, "__members__"):
            return f"tl.{kind.__name__}.{value.name}"
        if value is _MISSING:
            return "undefined"
        if isinstance(value, jit.JITFunction):
            label = self._label(value)
            if name != KERNEL:  # programs keep counters and the like on what they launch
                self._attributes(label, value)
            return label
        while self._others.setdefault(name, value) is not value:
            name += "'"
        self.names_values = True
        return f"a {kind.__name__}"

    def settle(self) -> dict[str, str]:
        """The inputs that need no scan."""
        while self._pending:
            self._function(*self._pending[0])
            del self._pending[0]  # only now: a function that was not read must fail again
        return self.inputs

    def finish(self) -> dict[str, str]:
        """Raises Uncacheable if something reached cannot be described."""
        self.settle()
        scanned: dict[str, str] = {}
        count = 0
        while count < len(self._others):  # the scan may find JIT functions that reach more
            count, scanned = len(self._others), self._scanned()
            self.settle()
        return self.inputs | scanned

    @property
    def runs_python(self) -> bool:
        """After `finish`."""
        return self._python is not None

    def run(self, compile: Callable[[], _T], inputs: Inputs) -> _T:
        """The Python code that the kernel reaches runs during its compile, and may read files."""
        return self._python.run(compile, inputs.manifest) if self._python else compile()

    def _label(self, function: Any) -> str:
        if id(function) not in self._labels:
            label = name_of(function)
            if label in self._labels.values():
                label += f"#{len(self._labels)}"
            self._labels[id(function)] = label
            self._pending.append((label, function))
        return self._labels[id(function)]

    def _attributes(self, label: str, function: Any) -> None:
        if id(function) not in self._held:
            self._held[id(function)] = function
            found = attributes.of_function(function)
            if not _is_tritons(type(function)):
                found["__class__"] = type(function)
            for name, value in found.items():
                self._add(f"{label}.{name}", self.describe(f"{label}.{name}", value))

    def _function(self, label: str, function: Any) -> None:
        read, self._bindings = names.read(function.src), []
        self.inputs[f"source of {label}"] = digest(f"{read.digest} {function.noinline}")[:32]
        self.inputs[f"line of {label}"] = str(function.starting_line_number)
        # Triton counts from the `def`, and its own key misses decorators that grow by a line.
        below = next((i for i, line in enumerate(function.raw_src) if _DEF.match(line)), 0)
        self.inputs[f"code lines of {label}"] = digest(f"{read.digest_with_lines} {below}")[:32]
        if not _is_tritons(type(function)):  # a subclass may know of more inputs
            self.inputs[f"key of {label}"] = digest(function.cache_key)[:32]
        scope = function.get_capture_scope()
        closure, prefix = function.fn.__code__.co_freevars, _prefix(function)
        any_global = knobs.compilation.allow_non_constexpr_globals
        for chains, is_free in ((read.in_body, any_global), (read.in_defaults, True)):
            for chain in chains:
                value = scope.get(chain[0], _MISSING)
                if value is _MISSING:
                    continue
                self.names_values |= not isinstance(value, (ModuleType, jit.JITFunction))
                if is_free or _may_be_read(value):
                    self._chain(f"{label}." if chain[0] in closure else prefix, chain, value)
        for parameter in function.params:  # a helper's defaults are those of its definition
            if parameter.has_default:
                self._constant(f"{label}({parameter.name})", parameter.default)
        for name, value in attributes.of_types(read.words).items():
            self._constant(name, value)
        # The other inputs are for people. This one says what each of its names is bound to.
        self.inputs[f"code of {label}"] = digest("\0".join(self._bindings))[:32]

    def _chain(self, prefix: str, chain: names.Chain, value: Any) -> None:
        name = prefix + chain[0]
        for attribute in chain[1:]:
            owner = value
            if type(value) is language.constexpr and attribute not in ("value", "type"):
                owner = value.value
            try:
                found = getattr(owner, attribute, _MISSING)
            except Exception:  # in a branch that is not compiled, perhaps
                break
            is_code = callable(found) and type(found) is not language.constexpr
            if is_code and not isinstance(owner, ModuleType):
                # Triton's own functions count by name, which leaves out what was set on them.
                is_added = isinstance(owner, FunctionType) and attribute in vars(owner)
                if is_added or isinstance(found, jit.JITFunction):
                    self._constant(f"{name}.{attribute}", found)
                break  # a method can read all of its object
            name, value = f"{name}.{attribute}", found
            if value is _MISSING:
                break
        self._constant(name, value)

    def _constant(self, name: str, value: Any) -> None:
        if _is_part_of_triton(value):  # the compiler's digest covers what it does
            if value.__module__ == "triton.language.target_info":
                self.inputs["target of the driver"] = str(language.target_info.current_target())
            text = f"{value.__module__}.{value.__qualname__}"
            is_obvious = getattr(language, name.rpartition(".")[2], None) is value
        else:
            text = self.describe(name, value)
            is_obvious = isinstance(value, jit.JITFunction) and text == name
        self._bindings.append(f"{name}={text}")
        if not is_obvious:
            self._add(name, text)

    def _add(self, name: str, text: str) -> None:
        # Two modules, or two generated files, may share a name.
        while self.inputs.setdefault(f"constant {name}", text) != text:
            name += "'"

    def _scanned(self) -> dict[str, str]:
        from kernelcache.adapter import PythonInputs

        self._python = found = PythonInputs(dict(self._others), by_file=False)
        parts = found.parts(of_host=False)
        # The scan goes by bytecode, which lacks annotations. Triton goes by source.
        for value in found.scan.objects():
            if isinstance(value, jit.JITCallable) and not _is_tritons(value):
                is_compiled = isinstance(value, jit.JITFunction)
                self._attributes(self._label(value) if is_compiled else name_of(value), value)
        roots = {f"code {name}": f"value of {name}" for name in self._others}
        return {roots.get(name, name): value for name, value in found.inputs.items()} | parts


def _is_part_of_triton(value: Any) -> bool:
    """A function or class of Triton's, as opposed to an instance or a wrapper of the user's."""
    return callable(value) and hasattr(value, "__qualname__") and _is_tritons(value)


def _may_be_read(value: Any) -> bool:
    """Triton refuses other globals, so a name that is bound to one must be a local too."""
    if isinstance(value, (ModuleType, jit.JITCallable, language.constexpr, language.dtype)):
        return True
    if getattr(value, "__triton_builtin__", False) or getattr(value, "__triton_aggregate__", False):
        return True
    if isinstance(value, type) and issubclass(value, tuple):
        return True
    return str(getattr(value, "__module__", "")).startswith(LANGUAGES)
