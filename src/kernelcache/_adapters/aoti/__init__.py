"""AOTInductor: the files that `aoti_compile_and_package` and `aot_compile` make of a graph."""

from __future__ import annotations

import inspect
import os
import shlex
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import codecache, compile_fx, config, cpp_builder
from torch._inductor.runtime.runtime_utils import cache_dir

from kernelcache._adapters.aoti import exported
from kernelcache._adapters.aoti.exported import refused
from kernelcache._adapters.aoti.weights import Weights
from kernelcache._adapters.inductor import described, graphs
from kernelcache._adapters.inductor.beyond_key import metadata
from kernelcache._adapters.inductor.beyond_key.sources import Sources
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    Policy,
    Uncacheable,
    cached,
    cause,
    digest,
    has_several_ranks,
    is_on,
    require,
    setting,
    settings,
    wrap,
    write_file,
)

NAME = "aoti"
# Weights that the compile has changed, as `freezing` does, stay in the entry up to this size.
_MAX_BYTES = 256 << 20
_PATH = "aot_inductor.output_path"

_current: ContextVar[_Model | None] = ContextVar("aoti", default=None)


def check(_: Any) -> None:
    require(compile_fx, "compile_fx_aot", ["model_", "example_inputs_", "config_patches"])
    require(codecache, "AotCodeCompiler.compile", ["graph", "wrapper_code", "device_type"])
    require(codecache, "split_aot_inductor_output_path", ["path"])
    require(cpp_builder, "CppBuilder.build")


def install(_: Any) -> None:
    wrap(compile_fx, "compile_fx_aot", _compile, binds=True)
    wrap(codecache.AotCodeCompiler, "compile", _link)
    codecache.AotCodeCompiler.compile = staticmethod(codecache.AotCodeCompiler.compile)
    wrap(cpp_builder.CppBuilder, "build", _build)


class _Model(Compile[Any]):
    dsl = NAME

    def __init__(self, given: Mapping[str, Any], run: Callable[[], Any]) -> None:
        self._given, self._run = given, run
        self._module, self._options = given["model_"], dict(given.get("config_patches") or {})
        stacks = (node.meta.get("nn_module_stack") for node in self._module.graph.nodes)
        outermost = next((next(iter(stack.values()))[1] for stack in stacks if stack), "graph")
        self.op = f"exported {str(getattr(outermost, '__name__', outermost)).rpartition('.')[2]}"
        path = self._options.get(_PATH, config.aot_inductor.output_path)
        self._path = path or codecache.code_hash(self._module.code)
        folder, self._name = codecache.split_aot_inductor_output_path(self._path)
        self._folder = os.path.join(cache_dir(), folder)
        self._sources, self._notes = Sources(compilers={}), dict[str, str]()
        # What the hooks find during the compile.
        self.toolchain, self.files, self.graph, self.code = Inputs(), list[Any](), None, ""

    def key(self, inputs: Inputs) -> None:
        if "inner_compile" in self._given or self._options.get("extern_node_serializer"):
            raise refused("it was given a compiler or a serializer of the caller's")
        # torch adds to the metadata in place, at its first compile.
        given = self._options.get("aot_inductor.metadata", config.aot_inductor.metadata)
        given = {name: one for name, one in given.items() if not name.startswith("AOTI_")}
        with config.patch(self._options | {_PATH: self._name, "aot_inductor.metadata": given}):
            self._add_options(inputs)
            nodes = list(exported.nodes(self._module))  # a refusal need not hash the weights
            self._weights = Weights(self._module)
        for number, value in enumerate(self._given["example_inputs_"]):
            inputs.argument(str(number), exported.of_value(value))
        inputs.value("traced graph", digest(nodes))
        inputs.value("dynamic sizes", digest(exported.shapes(self._module)))
        inputs.value("the weights", digest(self._weights.states()))
        inputs.cpu()  # the wrapper is built with -march=native, also for a GPU
        for name in os.environ:
            if name.startswith(("AOT", "TORCH_CUDA_ARCH_LIST")):
                inputs.variable(name)

    def _add_options(self, inputs: Inputs) -> None:
        for name in ("fx_wrapper", "aot_inductor.package_cpp_only", "force_disable_caches"):
            if config.get_config_copy().get(name):
                raise refused(f"torch's option {name} is set")
        given = self._given["example_inputs_"]
        details = codecache.FxGraphHashDetails(self._module, given, {}, [])
        self._notes = described.describe(details)
        details.gm, details.example_inputs = None, []
        torch_key = codecache.FxGraphCachePickler(self._module).get_hash(details)
        inputs.value("traced settings", torch_key.encode())
        self._sources.of_graph = metadata.of_graph(self._module)
        self._sources.add_to_key(inputs, torch_key, None)

    def describe(self) -> Mapping[str, str]:
        return {n: one for n, one in self._notes.items() if not n.startswith("input ")}

    def _place(self, name: str) -> str:
        return self._path if name == self._name else os.path.join(self._folder, name)

    def load(self, artifact: Artifact) -> Any:
        meta = artifact.meta
        if meta["folder"] not in ("", self._folder):
            raise Miss(f"its library looks for its kernels in {meta['folder']}, not {self._folder}")
        for name, cuts in meta["files"].items():
            data = b"".join(self._weights.put_back(artifact[name], cuts))
            write_file(self._place(name), data, 0o777 if name.endswith(".so") else 0o666)
        if isinstance(meta["result"], str):
            return self._place(meta["result"])
        return [
            self._place(one) if type(one) is str else self._table(one) for one in meta["result"]
        ]

    def _table(self, names: Mapping[str, str]) -> Any:
        """The weights that the package is to hold as pickles."""
        from torch.export.pt2_archive._package_weights import TensorProperties, Weights

        tensors = {name: self._weights.tensors[own] for name, own in names.items()}
        return Weights({name: (one, TensorProperties(one)) for name, one in tensors.items()})

    def build(self, out: Output, inputs: Inputs) -> Any:
        with graphs.gathering(self._sources, self._module):
            with setting(_current, self if out.is_wanted else None):
                result = self._run()
            try:
                if out.is_wanted:
                    self._pack(result, out, inputs)
            except Uncacheable as error:
                out.discard(str(error))
            except Exception as error:
                out.discard(f"its files could not be read ({cause(error)})")
        return result

    def _pack(self, result: Any, out: Output, inputs: Inputs) -> None:
        graph: Any = self.graph
        saved = self._sources.of_result(types.SimpleNamespace(source_code=self.code))[1]
        if why := self._sources.doubt or inputs.restore(saved):
            raise refused(str(why))
        inputs.include(self.toolchain)
        constants = [name for name in graph.constants if name not in graph.folded_constants]
        constants = [graph.get_original_value_of_constant(name) for name in constants]
        large = [one for one in constants if one.is_mkldnn or one.untyped_storage().nbytes() > 256]
        names = [self._weights.name_of(one) for one in large]
        changed = (one for one, name in zip(large, names, strict=True) if name is None)
        if sum(one.nbytes for one in changed) > _MAX_BYTES:
            raise refused("the compile changed its weights, and they are too large to store")
        files = out.meta["files"] = {}
        for path in dict.fromkeys(one for one in self.files if type(one) is str and one):
            held = list(filter(None, names)) if path.endswith((".so", ".blob")) else []
            data, files[os.path.basename(path)] = self._weights.cut_from(path, held)
            out.add(os.path.basename(path), data, compress=not path.endswith(".so"))
        # A library that is in no package holds the paths of its GPU kernels.
        has_paths = isinstance(result, str) and any(name.endswith("bin") for name in files)
        out.meta["folder"] = self._folder if has_paths else ""
        inputs.value("variant", out.meta["folder"])
        out.meta["graph"] = digest(graph.orig_gm.code)
        out.meta["result"] = self._named(result)

    def _named(self, result: Any) -> Any:
        if isinstance(result, str):
            return os.path.basename(result)
        if isinstance(result, list):
            return [self._named(one) for one in result if one != ""]
        return {name: self._weights.name_of_pickled(*pair) for name, pair in result.items()}

    def agrees(self, out: Output, stored: Artifact) -> bool:
        return bool(out.meta.get("graph") == stored.meta["graph"])


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if (
        not is_on(NAME)
        or not is_on("inductor")
        or not isinstance(given["model_"], torch.fx.GraphModule)
    ):
        return original(*args, **kwargs)
    # Ranks may talk to each other while they compile, so none may wait for another.
    policy = Policy(wait=not has_several_ranks(), verify=settings().verify)
    return cached(_Model(given, lambda: original(*args, **kwargs)), policy)


def _link(
    original: Any, graph: Any, wrapper_code: str, kernel_code: str, *args: Any, **kwargs: Any
) -> Any:
    if (model := _current.get()) is None:
        return original(graph, wrapper_code, kernel_code, *args, **kwargs)
    is_packaged = config.aot_inductor.package
    with config.patch({"aot_inductor.package": True}):  # only then does torch list its files
        model.files = original(graph, wrapper_code, kernel_code, *args, **kwargs)
    model.graph = graph
    has_triton = kwargs["device_type"] != "cpu"
    model.code = kernel_code + "async_compile.triton(" * has_triton
    libraries = [one for one in model.files if type(one) is str and one.endswith(".so")]
    return model.files if is_packaged else libraries[-1]


def _build(original: Any, builder: Any) -> Any:
    """Counts the C++ compiler, and the headers and libraries that it reads."""
    sources = shlex.split(builder._sources_args)
    model = _current.get()
    if (
        model is None
        or builder._precompiling
        or not any(one.endswith((".wrapper.cpp", ".kernel.cpp", ".wrapper.o")) for one in sources)
    ):
        return original(builder)
    header = builder._build_option.precompiled_header
    made = [
        *sources,
        builder.get_target_file_path(),
        *([os.path.dirname(header)] if header else []),
    ]
    model.toolchain.made(*made)
    with model.toolchain.observe(only_programs=True):
        return original(builder)
