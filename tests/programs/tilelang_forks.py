"""Imports TileLang, and runs each program that is asked for in a fresh fork."""

import atexit
import json
import os
import runpy
import sys
import tempfile
import traceback

import tilelang_probe  # noqa: F401


def run(script, cwd, env, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    os.environ.update(env)
    tempfile.tempdir = None
    os.chdir(cwd)
    sys.path.insert(0, cwd)
    status = 0
    try:
        runpy.run_path(f"{cwd}/{script}", run_name="__main__")
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(status)  # taking torch apart would cost a second


for line in sys.stdin:
    pid = os.fork()
    if pid == 0:
        run(**json.loads(line))
    print("@status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
