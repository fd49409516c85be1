"""Ray and Dask send a task to a worker with cloudpickle, which copies functions of `__main__`."""

from harness import needs

pytestmark = needs("cloudpickle")

DRIVER = """
    import dataclasses, sys
    import cloudpickle, kernelcache, probe

    FACTOR = 2

    @dataclasses.dataclass
    class Config:
        factor: int = FACTOR

    class Scale:
        def __init__(self, config):
            self.config = config

        def times(self, n):
            return n * self.config.factor

        def of(self, n):
            return self.times(n)

    def scaled(n):
        return Scale(Config()).of(n)

    @kernelcache.jit_cache(op="build")
    def build(width, depth):
        probe.compiled()
        return b"%d" % scaled(width) + (build(width, depth - 1) if depth else b"")

    def task():
        results = [build(4, 1), build(4, 1)]
        return [*results, len(build.cache), build.cache_info().misses]

    if sys.argv[1:] == ["call"]:
        probe.report(task())
    with open("task.pickle", "wb") as file:
        cloudpickle.dump(task, file)
"""
WORKER = "import pickle, probe; probe.report(pickle.load(open('task.pickle', 'rb'))())"


def test_a_worker_hits_what_the_driver_compiled_and_sees_an_edit(project):
    project.write("main.py", DRIVER)
    project.write("worker.py", WORKER)
    assert project.run("main.py", "call").result == ["88", "88", 2, 2]
    worker = project.run("worker.py")
    assert (worker.result, worker.compiles, worker.warnings) == (["88", "88", 1, 0], 0, [])

    project.edit("main.py", "FACTOR = 2", "FACTOR = 3")
    project.run()
    worker = project.run("worker.py")
    assert (worker.result, worker.compiles) == (["1212", "1212", 2, 2], 2)


def test_workers_that_lack_the_script_share_their_results(project):
    project.write("main.py", DRIVER)
    project.run()
    (project.root / "main.py").unlink()
    runs = [project.run("-c", WORKER) for _ in range(2)]
    assert [(run.result[0], run.compiles) for run in runs] == [("88", 2), ("88", 0)]
