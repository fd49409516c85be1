"""On a new host, `run` hashes what a bundle names before the job asks for it."""

import shutil
import sys

MAIN = """
import glob, os, subprocess, sys, time, kernelcache, probe

@kernelcache.jit_cache
def build():
    probe.compiled()
    return subprocess.check_output(["gcc", "-E", "-P", "k.c"]).split()[-1].decode()

def has_helper():
    mine = os.environb[b"KERNELCACHE_DIR"]
    for path in glob.glob("/proc/[0-9]*"):
        try:
            is_ours = mine + b"\\0" in open(f"{path}/environ", "rb").read()
        except OSError:
            continue
        if is_ours and path != f"/proc/{os.getpid()}":
            return True

while sys.argv[1:] and has_helper():
    time.sleep(0.05)
read = set()
sys.addaudithook(lambda event, args: event == "open" and read.add(str(args[0])))
probe.report([build(), sorted(p for p in read if p.startswith(("/usr/include", "/usr/lib/gcc")))])
"""


def test_a_job_reads_no_header_that_was_hashed_for_it_and_still_sees_an_edit(project):
    project.write("main.py", MAIN)
    project.write("k.c", "#include <stdlib.h>\n#include <math.h>\n#include <pthread.h>\n2")
    project.cli("run", "--bundle", "job.kcb", "--", sys.executable, "main.py")
    project.env["KERNELCACHE_READ_ONLY"] = str(project.root / "job.kcb")

    shutil.rmtree(project.cache)
    alone = project.run()
    assert alone.compiles == 0 and "/usr/include/math.h" in alone.result[1]
    shutil.rmtree(project.cache)
    helped = project.run_cached("main.py", "wait")
    assert (helped.result, helped.compiles, helped.warnings) == (["2", []], 0, [])

    shutil.rmtree(project.cache)
    project.edit("k.c", "\n2", "\n3")
    assert project.run_cached("main.py", "wait").result[0] == "3"
