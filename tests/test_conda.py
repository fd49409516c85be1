"""conda's Pythons are built for an old C library, and lack some of Linux's names."""

from cute_programs import cute_project
from harness import needs


@needs("cutlass", "tvm_ffi")
def test_a_python_without_memfd_create_or_the_boot_clock_still_hits(project):
    main = """
        from scale import *
        x = numpy.ones(1, numpy.float32)
        kernelcache.jit_cache(lambda: cute.compile(scale, vector(), 3, options=FFI))()(x)
        probe.report(float(x[0]))
    """
    cute_project(project, main)
    lacking = "import os, time; [vars(m).pop(n, 0) for m in (os, time) for n in %r]"
    lacking %= (["memfd_create", "CLOCK_BOOTTIME"],)
    project.edit("start.py", "import sys", f"{lacking}\nimport sys")
    runs = [project.run() for _ in range(2)]
    assert [(run.result, run.compiles, run.warnings) for run in runs] == [(6, 1, []), (6, 0, [])]
