"""`cutlass_call` in many forms. Reports each module's digest, and with a GPU its result."""

import concurrent.futures
import hashlib
import os
import sys

import cutlass
import cutlass.jax as cjax
import jax
import jax.numpy as jnp
import probe
from cutlass import cute

OFFSET = int(os.environb.get(b"OFFSET", b"0"))


@cute.kernel
def kernel(a, out, scale: cutlass.Constexpr):
    i, _, _ = cute.arch.thread_idx()
    out[i] = a[i] * scale + OFFSET


@cute.jit
def launch(stream, a, *out, scale: cutlass.Constexpr = 2):
    source = a["x"] if cutlass.const_expr(isinstance(a, dict)) else a
    target = out[0] if cutlass.const_expr(len(out)) else source
    kernel(source, target, scale).launch(grid=[1, 1, 1], block=[32, 1, 1], stream=stream)


x = jnp.ones(32)
FORMS = {
    "plain": ({}, x),
    "keyword": ({"scale": 3}, x),
    "pytree": ({}, {"x": x}),
    "spec": ({"input_spec": (cjax.TensorSpec(ptr_assumed_align=16),)}, x),
    "alias": ({"input_output_aliases": {0: 0}}, x),
    "static": ({"use_static_tensors": True}, x),
    "options": ({"compile_options": "--opt-level 1"}, x),
}


def lower(form):
    options, argument = FORMS[form]
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    function = jax.jit(lambda a: cjax.cutlass_call(launch, output_shape_dtype=shape, **options)(a))
    text = function.trace(argument).lower(lowering_platforms=("cuda",)).as_text()
    value = float(function(argument)[5]) if jax.default_backend() == "gpu" else None
    return hashlib.sha256(text.encode()).hexdigest(), value


forms = sys.argv[1:] or list(FORMS)
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    results = dict(zip(forms * 2, pool.map(lower, forms * 2), strict=True))
memory = cjax.compile._CUTLASS_COMPILE_CACHE
held = len(memory)
cjax.release_compile_cache()
try:
    FORMS["broken"] = ({"scale": "text"}, x)
    lower("broken")
except Exception:
    probe.report({"modules": results, "held": [held, len(memory)]})
