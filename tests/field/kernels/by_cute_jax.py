import re

import cfg
import cutlass
import cutlass.jax
import jax
import mathlib
from cutlass import cute

MARK = 0x5EED0000


def make(captured):
    @cute.jit
    def fill(stream, out: cute.Tensor, *, k: cutlass.Constexpr):
        out[0] = MARK + mathlib.scaled(k) * cfg.N * captured
        out[1] = cutlass.Int32(cutlass.Float32(out[1]) * 1.5)  # a newer CPU does this with AVX

    def build(k=1):
        shape = jax.ShapeDtypeStruct((2,), "int32")
        call = cutlass.jax.cutlass_call(fill, output_shape_dtype=shape, k=k)
        return jax.jit(lambda: call()).trace().lower(lowering_platforms=("cuda",))

    return build


def run(lowered):
    """Only a GPU can launch it, so this finds the marked number in its machine code."""
    text = re.search(r'module = "(.*?)"', lowered.as_text())[1].encode()
    module = re.sub(
        rb"\\(\\|..)", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text
    )
    (number,) = set(re.findall(rb"(?s)(..)\xed\x5e", module))
    return int.from_bytes(number, "little")
