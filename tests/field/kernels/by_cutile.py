import io

import cfg
import cuda.tile as ct
import in_c
import mathlib
from cuda.tile import compilation

in_c.count_starts(lambda words: "--lineinfo" in words)
ARRAY = compilation.ArrayConstraint(
    ct.int32,
    1,
    index_dtype=ct.int32,
    stride_lower_bound_incl=0,
    alias_groups=(),
    may_alias_internally=False,
)
SIGNATURE = compilation.KernelSignature([ARRAY], compilation.CallingConvention.cutile_python_v1())


def make(captured):
    def build(k=1):
        n = mathlib.scaled(k) * cfg.N * captured

        @ct.kernel
        def fill(x):
            ct.store(x, (0,), ct.full((1,), n, ct.int32))

        ct._cext.default_tile_context.config.temp_dir = in_c.folder()  # a fork deletes cuTile's own
        cubin, arch = io.BytesIO(), f"sm_{in_c.arch().rstrip('a')}"
        compilation.export_kernel(fill, [SIGNATURE], cubin, gpu_code=arch, output_format="cubin")
        return cubin.getvalue()

    return build


run = in_c.stored_in_cubin
