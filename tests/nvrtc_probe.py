"""Imported by the tests' programs: counts compiles at NVRTC, for each library that calls it."""

import functools
import os
import types

import probe


def counting(function):
    def counted(*args):
        return probe.compiled() or function(*args)

    # As one of our hooks, so that counting is no monkeypatch.
    counted._kernelcache_hook = counted.__wrapped__ = function
    return counted


@functools.cache
def cupy_without_gpu():
    """CuPy's compiler, told which GPU to compile for. Its modules keep their PTX."""
    from cupy.cuda import compiler

    class Module:
        def load(self, code):
            self.code = code

        def _set_mapping(self, mapping):
            self.mapping = mapping

    compiler.nvrtc.compileProgram = counting(compiler.nvrtc.compileProgram)
    compiler.function = types.SimpleNamespace(Module=Module)
    compiler._get_arch = lambda: os.environ.get("ARCH", "90a")
    compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "ptx")
    return compiler


@functools.cache
def counted_core():
    from cuda import core
    from cuda.core import _program

    _program._program_compile_uncached = counting(_program._program_compile_uncached)
    return core


@functools.cache
def counted_warp():
    import warp

    warp.config.log_level = warp.LOG_ERROR
    warp.init()
    library = warp._src.context.runtime.core
    library.wp_cuda_compile_program = counting(library.wp_cuda_compile_program)
    return warp


@functools.cache
def _counted_bindings():
    from cuda.bindings import nvrtc

    nvrtc.nvrtcGetPTXSize(0)  # our hooks are installed at the first call
    hook = nvrtc.nvrtcCompileProgram
    if not hasattr(hook, "__wrapped__"):
        nvrtc.nvrtcCompileProgram = counting(hook)
    for cell in getattr(hook, "__closure__", None) or ():  # the function below our hook
        if cell.cell_contents is hook.__wrapped__:
            cell.cell_contents = counting(hook.__wrapped__)
    return nvrtc


def through_bindings(source, options, headers=(), expressions=(), name="fill.cu"):
    """All that NVRTC tells of a program."""
    nvrtc, headers = _counted_bindings(), dict(headers)
    texts, names = ([text.encode() for text in side] for side in (headers.values(), headers))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(names), texts, names)
    for expression in expressions:
        nvrtc.nvrtcAddNameExpression(program, expression.encode())
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    told = {"status": status.name}
    for kind in ("ProgramLog",) if status else ("ProgramLog", "PTX", "CUBIN", "LTOIR"):
        size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1]
        told[kind] = b" " * size if size > 1 else bytearray(size)  # Python shares b" "
        assert not told[kind] or not getattr(nvrtc, f"nvrtcGet{kind}")(program, told[kind])[0]
    for expression in () if status else (*expressions, "another"):
        status, lowered = nvrtc.nvrtcGetLoweredName(program, expression.encode())
        told[expression] = status.name if status else bytes(lowered)
    nvrtc.nvrtcDestroyProgram(program)
    return told
