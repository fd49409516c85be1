"""On a new host, `run` hashes what a bundle names before the job asks for it."""

import shutil
import sys
import time

OF_HEADERS = """
import subprocess, kernelcache, probe

@kernelcache.jit_cache
def build():
    probe.compiled()
    return subprocess.check_output(["gcc", "-E", "-P", "k.c"]).split()[-1].decode()
"""
OF_A_PACKAGE = """
import probe
from kernelcache.adapter import Compile, cached

class Tool(Compile):
    op = dsl = family = "tool"

    def key(self, inputs):
        inputs.package("tool", skip=lambda name: name == "tests")

    def build(self, out, inputs):
        probe.compiled()
        out.add("result", b"2")
        return "2"

    def load(self, artifact):
        return artifact["result"].decode()

build = lambda: cached(Tool())
"""
MAIN = """
import glob, os, sys, time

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
places = "/usr/include", "/usr/lib/gcc", os.path.abspath("site/tool")
probe.report([build(), sorted(path for path in read if path.startswith(places))])
"""


def test_a_job_reads_no_file_of_a_package_that_was_hashed_for_it(project):
    for number in range(40):
        project.write(f"site/tool/part{number}.py", "2")
    project.write("site/tool/__init__.py", "")
    project.write("main.py", OF_A_PACKAGE + MAIN)
    project.env["PYTHONPATH"] += f":{project.root / 'site'}"
    project.cli("run", "--bundle", "job.kcb", "--", sys.executable, "main.py")
    project.env["KERNELCACHE_READ_ONLY"] = str(project.root / "job.kcb")
    time.sleep(2)  # younger files get no memo

    shutil.rmtree(project.cache)
    assert len(project.run().result[1]) == 41
    shutil.rmtree(project.cache)
    helped = project.run_cached("main.py", "wait")
    assert (helped.result, helped.compiles, helped.warnings) == (["2", []], 0, [])

    shutil.rmtree(project.cache)
    project.write("site/tool/part7.py", "3")
    assert project.run_cached("main.py", "wait").compiles == 1


def test_a_job_reads_no_header_that_was_hashed_for_it_and_still_sees_an_edit(project):
    project.write("main.py", OF_HEADERS + MAIN)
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
