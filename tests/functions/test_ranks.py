"""A cached function that talks to other ranks does not wait for their lock."""

from harness import needs

MAIN = """
    import datetime, os, sys, kernelcache, probe, torch
    import torch.distributed as dist
    from torch.distributed import all_reduce

    rank, wait = int(sys.argv[1]), datetime.timedelta(seconds=60)
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("gloo", store, wait, world_size=2, rank=rank)

    @kernelcache.jit_cache
    def by_module(n):
        dist.all_reduce(total := torch.tensor([n]))
        return str(total.item())

    @kernelcache.jit_cache
    def by_name(n):
        all_reduce(total := torch.tensor([n]))
        return str(total.item())

    probe.report([by_module(1), by_name(2)])
    dist.barrier()
    dist.destroy_process_group()
"""


@needs("torch")
def test_a_collective_inside_a_cached_function(project):
    project.write("main.py", MAIN)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [project.start("main.py", str(rank), env=env) for rank in range(2)]
    assert [rank.finish().result for rank in ranks] == [["2", "4"]] * 2
