"""A cached function may call itself deeply, though each level takes many frames of ours."""

MAIN = """
    import sys, kernelcache, probe

    @kernelcache.jit_cache
    def chain(depth):
        probe.compiled()
        return chain(depth - 1) + b"." if depth else b""

    try:
        result = len(chain(int(sys.argv[1])))
    except RecursionError:
        result = "too deep"
    probe.report([result, sys.getrecursionlimit()])
"""


def test_deep_recursion_works_and_endless_recursion_still_raises(project):
    project.write("main.py", MAIN)
    runs = [project.run("main.py", depth) for depth in (200, 200)]
    assert [(run.result, run.compiles, run.warnings) for run in runs] == [
        ([200, 1000], compiles, []) for compiles in (201, 0)
    ]
    assert project.run("main.py", -1).result == ["too deep", 1000]
