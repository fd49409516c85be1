"""Runs programs in forks of a process that has imported torch, which saves seconds a run."""

import gc
import json
import os
import signal
import sys
import tempfile
import traceback
import types
import warnings

_TIMEOUT = 600


def warm_up(folder):
    """Turns the cache on. A first compile loads much that a fork can inherit."""
    os.environ |= {
        "KERNELCACHE_DIR": f"{folder}/warm-up",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/torch",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    import kernelcache

    kernelcache.enable()
    import torch
    import torch._inductor.config

    warnings.simplefilter("ignore")
    # Graphs then call torch's own kernels, so no C++ is built.
    torch._inductor.config.fallback_by_default = True
    for _ in range(2):  # a miss and a hit. After a backward pass, no fork could have one.
        torch.compile(lambda x: x * 2)(torch.ones(2))
        torch.compile(lambda x: x * 3, dynamic=True)(torch.ones(2))
        torch.compile(torch.nn.Sequential(torch.nn.ReLU()))(torch.ones(2))
        torch._dynamo.reset()
    import torch.distributed.tensor.experimental  # Dynamo imports it in most traces

    gc.freeze()
    gc.disable()


def in_a_fork(work, cache, **settings):
    """Returns the result of `work` or its error, the frames that Dynamo traced, and our events."""
    return all_in_a_fork([work], cache, **settings)[0]


def all_in_a_fork(works, cache, **settings):
    """One after the other. A fork's first trace costs three times as much as each later one."""
    with tempfile.TemporaryFile("w+") as answer, tempfile.TemporaryFile("w+") as said:
        if not (child := os.fork()):
            try:
                os.dup2(said.fileno(), 2)
                json.dump([observed(work, cache, settings) for work in works], answer)
                answer.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0), said.seek(0)
        crashed = {"error": "it crashed", "traced": 0, "events": []}
        found = json.loads(answer.read() or "null") or [crashed] * len(works)
        lines = [line for line in said if line.startswith("kernelcache:")]
        usual = {"result": None, "error": "", "warnings": lines}
        return [types.SimpleNamespace(**usual | one) for one in found]


def observed(work, cache, settings):
    import torch._dynamo.utils

    import kernelcache

    signal.alarm(_TIMEOUT)
    kernelcache.configure(dir=cache, **settings)
    found, events = {}, []
    kernelcache.subscribe(events.append)
    times = torch._dynamo.utils.compilation_time_metrics
    times.clear()
    try:
        found["result"] = work()
    except BaseException:
        found["error"] = traceback.format_exc()
    said = [(event.op, event.outcome, event.reason) for event in events if event.dsl == "dynamo"]
    # Dynamo's own counts of its traces, and of those that made a graph.
    found["traced"] = len(times.get("_compile.compile_inner", ()))
    return found | {"graphs": len(times.get("OutputGraph.call_user_compiler", ())), "events": said}


def run_main(folder):
    os.chdir(folder)
    sys.path[0], sys.dont_write_bytecode = str(folder), True
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile((folder / "main.py").read_text(), str(folder / "main.py"), "exec"), vars(main))
    return main.RESULT
