"""numba-cuda's `@cuda.jit` kernels, and `cuda.compile`, which needs no GPU."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from cuda import pathfinder
from numba.core import config, sigutils
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import compiler, dispatcher
from numba.cuda.cudadrv import driver, libs

from kernelcache._adapters.native import nvrtc
from kernelcache._adapters.numba import pickles
from kernelcache._adapters.numba.overloads import Handover, Overload, is_wanted
from kernelcache._adapters.numba.sources import Source, Sources
from kernelcache.adapter import Artifact, Inputs, Output, Uncacheable, digest, require, wrap

NAME = "numba_cuda"


def check(_: Any) -> None:
    if config.ENABLE_CUDASIM:  # the simulator compiles nothing
        return
    require(dispatcher, "CUDADispatcher.compile", ["sig"])
    require(dispatcher, "CUDADispatcher.compile_device", ["args", "return_type"])
    require(dispatcher, "_Kernel._rebuild", ["codelibrary", "extensions"])
    require(compiler, "compile", ["pyfunc", "sig", "cc", "output"])
    require(compiler, "_default_cc", ["cc"])


def install(cuda: Any) -> None:
    if config.ENABLE_CUDASIM:
        return
    wrap(dispatcher.CUDADispatcher, "compile", _kernel)
    wrap(dispatcher.CUDADispatcher, "compile_device", _device_function)
    wrap(compiler, "compile", _code, binds=True)
    cuda.compile = compiler.compile


def _library(name: str) -> str:
    return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)


def _without_names(code: str) -> str:
    """For comparing two compiles. A name holds a count of the functions compiled so far."""
    return digest(re.sub(r"_Z\w+", "", code))


class _OnGpu(Overload):
    dsl = NAME

    def __init__(self, owner: Any, signature: Any, run: Callable[[], Any], given: Any) -> None:
        super().__init__(owner, signature, run, dispatcher.cuda_target.target_context)
        self.given = given

    def has_lines(self) -> bool:
        is_debug = self.given.get("debug") or config.CUDA_DEBUGINFO_DEFAULT
        return bool(is_debug or self.given.get("lineinfo"))

    def add_history(self, inputs: Inputs, called: list[Source]) -> None:
        for place, source in enumerate(called):
            if not getattr(source.node, "_can_compile", True):
                signatures = [one.signature for one in source.node.overloads.values()]
                inputs.value(f"the signatures of {source.name} ({place})", Source(signatures).state)

    def add_toolchain(self, inputs: Inputs, capability: Any) -> None:
        inputs.value("target", "sm_" + "".join(map(str, capability)))
        inputs.package("numba_cuda")
        inputs.value("compiler nvvm", _content(_library("nvvm")))
        inputs.value("compiler libdevice", _content(libs.get_libdevice()))
        inputs.value("compiler nvrtc", _nvrtc())  # numba-cuda asks it which targets there are


@functools.cache
def _nvrtc() -> str:
    return nvrtc.identity([_library("nvrtc")])


@functools.cache
def _content(path: str) -> str:
    return Inputs().file(path)


class _CudaKernel(_OnGpu):
    def add_target(self, inputs: Inputs) -> None:
        if self.given.get("link"):
            raise Uncacheable("it links files of its own", quiet=True)
        self.add_toolchain(inputs, dispatcher.get_current_device().compute_capability)
        if driver._have_nvjitlink():
            inputs.value("compiler nvJitLink", _content(_library("nvJitLink")))
        else:
            inputs.value("CUDA driver", str(driver.driver.get_version()))

    def pack(self, result: Any, out: Output, reach: Sources) -> None:
        library = result.library
        if library._linking_files or library.needs_cudadevrt:
            raise Uncacheable("it links files of numba-cuda's or of its own", quiet=True)
        if library.referenced_objects:
            raise Uncacheable("its code holds an address on the GPU", quiet=True)
        if getattr(result, "launch_config_sensitive", False):
            raise Uncacheable("its code depends on how it is launched", quiet=True)
        data = pickles.dumps(result._reduce_states() | {"extensions": []}, reach.objects)
        out.meta["classes"] = pickles.copied_classes(data, reach.objects)
        out.meta["code"] = _without_names(library.get_asm_str())
        out.add("kernel", data)
        out.add("types", str(result.type_annotation).encode(), compress=True)

    def unpack(self, artifact: Artifact, reach: Sources) -> Any:
        pickles.adopt_classes(artifact.meta["classes"], reach.objects)
        kernel = dispatcher._Kernel._rebuild(**pickles.loads(artifact["kernel"], reach.objects))
        kernel.py_func, kernel.argtypes = self.function, self.args
        kernel.extensions = self.given.get("extensions") or []
        kernel.objectmode, kernel._type_annotation = False, artifact["types"].decode()
        kernel.bind()
        return kernel

    def is_from_numbas_cache(self) -> bool:
        return self.returned.type_annotation is None


class _Code(_OnGpu):
    """PTX or LTO-IR, and the type of the result."""

    def options(self) -> Any:
        return self.given

    def add_target(self, inputs: Inputs) -> None:
        self.add_toolchain(inputs, compiler._default_cc(self.given["cc"]))

    def call(self, handover: Handover) -> None:
        self.returned = handover.result = handover.result or self.run()

    def pack(self, result: Any, out: Output, reach: Sources) -> None:
        # The PTX would hold the address of an array on the GPU, but the scan refuses those.
        data = pickles.dumps(result, reach.objects)
        out.meta["classes"] = pickles.copied_classes(data, reach.objects)
        out.meta["code"] = _without_names(result[0]) if isinstance(result[0], str) else ""
        out.add("code", data)

    def unpack(self, artifact: Artifact, reach: Sources) -> Any:
        pickles.adopt_classes(artifact.meta["classes"], reach.objects)
        return pickles.loads(artifact["code"], reach.objects)

    def is_from_numbas_cache(self) -> bool:
        return False

    def note_compiled(self) -> None:
        """It adds no overload to a dispatcher."""


def _kernel(original: Any, owner: Any, sig: Any) -> Any:
    run = functools.partial(original, owner, sig)
    if type(owner) is not dispatcher.CUDADispatcher or not is_wanted(NAME):
        return run()
    with global_compiler_lock:
        is_known = tuple(sigutils.normalize_signature(sig)[0]) in owner.overloads
        if (
            is_known
            or owner.specialized
            or not owner._can_compile
            or owner._launch_config_sensitive
        ):
            return run()
        return _CudaKernel(owner, sig, run, owner.targetoptions).get()


def _device_function(original: Any, owner: Any, args: Any, return_type: Any = None) -> Any:
    """It is compiled into its callers. They must know which values it has frozen."""
    with global_compiler_lock:
        is_new = args not in owner.overloads and is_wanted(NAME)
        result = original(owner, args, return_type)
        if is_new and not (function := _OnGpu(owner, args, list, {})).is_part_of_caller():
            function.note_compiled()
        return result


def _code(original: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, *args, **kwargs)
    if not is_wanted(NAME):
        return run()
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    function, signature = given.pop("pyfunc"), given.pop("sig")
    if not inspect.isfunction(getattr(function, "py_func", function)):
        return run()
    with global_compiler_lock:
        code = _Code(function, signature, run, given)
        code.holder = None
        return code.get()
