"""What keeping the IR, the PTX and the shared memory for `show` adds to a CuTe compile.

The two ways take turns in one process, and the fastest of each counts. It needs no GPU.
"""

import contextlib
import sys
import tempfile
import time
from unittest import mock

from common import heading, measure, row

ROUNDS = 15


def child():
    import cutlass
    import probe
    from quack.softmax import Softmax

    import kernelcache
    from kernelcache._adapters.cute import stages
    from kernelcache._engine import storing

    build = kernelcache.jit_cache(Softmax.compile.__wrapped__)
    keep = storing.keep

    def keep_no_stages(lookup, key, out, *rest):
        out.stages.clear()
        keep(lookup, key, out, *rest)

    def seconds():
        build.cache_clear()
        with tempfile.TemporaryDirectory() as folder, kernelcache.override(dir=folder):
            started = time.process_time()
            build(cutlass.BFloat16, cutlass.BFloat16, 1024)
            assert build.cache_info().misses == 1
            return time.process_time() - started

    def without():
        with (
            mock.patch.object(stages, "dumping_ptx", lambda same, _: contextlib.nullcontext(same)),
            mock.patch.object(stages, "launch_shared_memory", lambda *_: {}),
            mock.patch.object(storing, "keep", keep_no_stages),
        ):
            return seconds()

    rounds = [(without(), seconds()) for _ in range(ROUNDS)]
    probe.report([min(times) for times in zip(*rounds, strict=True)])


if sys.argv[1:]:
    child()
else:
    heading("without")
    row("Compiling quack's softmax", *measure(__file__, "child"), "ms", "0.98x")
