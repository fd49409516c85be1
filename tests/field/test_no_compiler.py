"""A runtime image has no compiler. It uses what was built with one only if it is told to."""

from field_harness import ON_NINJA, cold, only, pytest_generate_tests, warm  # noqa: F401
from native_harness import TRUST, runtime_image

GCC = "subprocess.run([shutil.which('gcc') or 'gcc', '-E', 'k.c'], check=True, stdout=-3)"


@only("bytes", "tilelang", "nvcc", *ON_NINJA)
def test_the_miss_says_so_and_the_setting_makes_it_a_hit(warm):
    if warm.adapter == "bytes":
        warm.write("k.c", "#include <stdio.h>")
        warm.edit("kernel.py", "probe.compiled()", f"probe.compiled(), {GCC}")
        warm.edit("kernel.py", "import cfg", "import cfg, shutil, subprocess")
        warm.job()
    host = runtime_image(warm)
    refused = warm.fork(**host).finish(check=False)
    assert refused.status and "is absent" in refused.warnings[0], refused.stderr
    assert "is absent" in warm.reasons()
    warm.check(warm.job(**host, **TRUST), [222], 0)
    warm.edit("mathlib.py", "2 *", "3 *")
    assert warm.fork(**host, **TRUST).finish(check=False).status
