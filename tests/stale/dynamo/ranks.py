"""DDP on real gloo ranks, each of which is a host with a cache of its own.

Run it with the names of some stories, or with none. tests/adapters/test_dynamo.py runs this.
"""

import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import forks

PROGRAM = """
import datetime, torch, torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

store, wait = dist.FileStore(MEETING, RANKS), datetime.timedelta(seconds=200)
dist.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS, timeout=wait)
dist._DEFAULT_FIRST_BUCKET_BYTES = 64

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(4, 4, bias=False) for _ in range(3))

    def forward(self, x):
        size, y = x.shape[0] * 2, self.first(x)
        left, right = y[:, :2], y[:, 2:]  # a later bucket gets inputs that share memory
        z = checkpoint(self.second, y, use_reentrant=False) if CHECKPOINT else self.second(y)
        return (self.third(z)[:, :2] * left + right).reshape(size)

def steps(compile):
    torch.manual_seed(0)
    model, found, graphs = Model(), [], []
    step = compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=CAP / 2**20))
    for rows in ROWS:
        model.zero_grad()
        result = step(torch.arange(rows * 4.0).view(rows, 4) / 8 + RANK)
        graphs.append(parameters_by_graph(result.grad_fn, model))
        result.backward(torch.ones_like(result))
        found += [result.flatten(), *(one.grad.flatten() for one in model.parameters())]
    if EVALUATES:
        with torch.no_grad():
            found.append(step(torch.ones(2, 4)))
    return torch.cat(found), graphs

def parameters_by_graph(last, model):
    names, found, waiting = {id(p): n for n, p in model.named_parameters()}, {}, [last]
    for node in waiting:
        earlier = [one for one, _ in node.next_functions if one is not None]
        waiting += earlier
        if "Compiled" in node.name():
            found[node] = sorted(names[id(n.variable)] for n in earlier if hasattr(n, "variable"))
    return sorted(found.values())

(compiled, graphs), (eager, _) = steps(torch.compile), steps(lambda model: model)
torch.testing.assert_close(compiled, eager)
RESULT = {"numbers": hash(tuple(compiled.tolist())), "graphs": graphs}
dist.barrier()
"""


def on_a_rank(folder, cache, settings):
    return forks.in_a_fork(functools.partial(forks.run_main, folder), cache, **settings)


def job(base, *hosts, edit=("", ""), cap=64, rows=(2, 2), is_varied=False, **settings):
    """A host is the name of its cache folder. Returns each rank's run."""
    home, started = Path(tempfile.mkdtemp(dir=base)), []
    with ProcessPoolExecutor(len(hosts), get_context("fork")) as pool:
        for rank, host in enumerate(hosts):
            values = {"MEETING": str(home / "meeting"), "RANK": rank, "RANKS": len(hosts)}
            values |= {"CAP": cap, "ROWS": rows, "CHECKPOINT": is_varied, "EVALUATES": is_varied}
            head = f"import os\nos.environ['TORCHINDUCTOR_CACHE_DIR'] = '{home}/torch{rank}'\n"
            (folder := home / str(rank)).mkdir()
            program = f"{head}globals().update({values})\n{PROGRAM.replace(*edit)}"
            (folder / "main.py").write_text(program)
            started.append(pool.submit(on_a_rank, folder, base / host, settings))
    runs = [one.result() for one in started]
    for run in runs:
        assert not run.error and not run.warnings, run
        run.reasons = [reason for op, _, reason in run.events if "Model" in op and reason]
    return runs


def results(runs):
    return [run.result for run in runs]


def traced(runs):
    """Dynamo also looks at a frame inside DDP itself, which it then leaves to Python."""
    return [run.graphs for run in runs]


def one_bundle_serves_all_ranks(base):
    plain, cold = job(base, "x", "y", adapters="triton"), job(base, "a", "b")
    assert len(plain[0].result["graphs"][0]) == 3 and results(cold) == results(plain)
    command = [sys.executable, "-m", "kernelcache", "bundle", base / "a.kcb"]
    subprocess.run(command, env=os.environ | {"KERNELCACHE_DIR": str(base / "a")}, check=True)
    warm = job(base, "c", "d", read_only=[base / "a.kcb"], on_compile="error")
    assert (results(warm), traced(warm)) == (results(plain), [0, 0]), warm
    mixed = job(base, "new", "a")
    assert (results(mixed), traced(mixed)) == (results(plain), [1, 0]), mixed
    assert traced(job(base, "a", "b", "new")) == [0, 0, 0]
    assert job(base, "a", verify=True)[0].reasons == ["verified"]


def other_buckets_or_another_model_are_traced(base):
    job(base, "a")
    (larger,) = job(base, "a", cap=128)
    assert len(larger.result["graphs"][0]) == 2 and "DDP's first bucket" in larger.reasons[0], (
        larger
    )
    assert results(job(base, "a", cap=128)) == [larger.result]
    edited = job(base, "a", "b", edit=("+ right", "- right"))
    assert edited[0].reasons == ["Model.forward changed"], edited
    assert traced(job(base, "a", "b", edit=("+ right", "- right"))) == [0, 0]
    assert traced(job(base, "a")) == [0]


def buckets_with_dynamic_shapes_a_checkpoint_and_evaluation(base):
    (cold,) = job(base, "a", rows=(2, 3, 5), is_varied=True)
    (warm,) = job(base, "a", rows=(2, 3, 5), is_varied=True)
    assert len(cold.result["graphs"][-1]) > 1 and traced([cold, warm]) == [3, 0], warm
    assert warm.result == cold.result


STORIES = [
    one_bundle_serves_all_ranks,
    other_buckets_or_another_model_are_traced,
    buckets_with_dynamic_shapes_a_checkpoint_and_evaluation,
]

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as base:
        forks.warm_up(base)
        for story in STORIES:
            if story.__name__ in sys.argv or len(sys.argv) == 1:
                story(Path(tempfile.mkdtemp(dir=base)))
