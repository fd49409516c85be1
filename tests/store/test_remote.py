"""A fleet that shares a remote: real servers, and a cache folder for each host."""

import collections
import itertools

import pytest
import servers
from harness import needs, wait_until
from hosts import CUTE_PROGRAM, Fleet, checked, outcomes, reason

import kernelcache
from kernelcache._model import entry as entries
from kernelcache._model.key import Key
from kernelcache._store.local.directory import Directory
from kernelcache._store.opening import open_store

pytestmark = needs("obstore", "redis")
each_store = pytest.mark.parametrize("kind", servers.KINDS)
# Many processes share few cores here. Tests of deadlines set their own.
PATIENT = {"KERNELCACHE_REMOTE_TIMEOUT": "30"}


@pytest.fixture
def kind():
    return "mount"


@pytest.fixture
def server(kind):
    return servers.shared(kind)


@pytest.fixture
def fleet(project, server):
    return Fleet(project, server.variables() | PATIENT)


def gets(relay):
    return collections.Counter(
        name for verb, name in relay.requests() if verb == "GET" and "entries-v1" in name
    )


@pytest.mark.parametrize(
    "kind",
    ["minio", *(pytest.param(k, marks=pytest.mark.slow) for k in ("valkey", "mount", "nginx"))],
)
def test_sixteen_hosts_compile_twenty_kernels_once(fleet, server):
    # Half of them in step, and half each in an order of its own.
    orders = [[(n + host * (host % 2)) % 20 for n in range(20)] for host in range(16)]
    started = [fleet.start(host, *order) for host, order in enumerate(orders)]
    runs = [checked(one, *order) for one, order in zip(started, orders, strict=True)]
    assert sum(run.compiles for run in runs) == 20
    assert [run.warnings for run in runs] == [[]] * 16
    assert outcomes(*runs)["compiled"] == 20
    assert server.count("leases") == 0

    late = fleet.run("late", *range(20))
    assert (late.compiles, outcomes(late)) == (0, {"remote_hit": 20})
    again = fleet.run("late", *range(20), remote=None)
    assert outcomes(again) == {"disk_hit": 20}


def test_the_ranks_of_a_host_fetch_each_entry_once(project):
    server = servers.shared("minio")
    fleet = Fleet(project, server.variables() | PATIENT)
    fleet.run("first", *range(8))
    with servers.Relay(server.port, delay=0.05) as relay:
        ranks = [fleet.start("new", *range(8), **server.variables(relay.port)) for _ in range(6)]
        assert sum(checked(rank, *range(8)).compiles for rank in ranks) == 0
    assert [count for name, count in gets(relay).items() if "?" not in name] == [1] * 8


@each_store
def test_a_family_is_fetched_ahead_after_a_few_hits(fleet):
    fleet.run("first", *range(10))
    fleet.project.write(
        "waits.py",
        """
        import glob, os, time, kernels
        for n in range(3):
            kernels.kernel(n)
        while len(glob.glob(os.environ["KERNELCACHE_DIR"] + "/entries-v1/*/*")) < 10:
            time.sleep(0.01)
        kernels.main(range(3, 10))
        """,
    )
    run = checked(fleet.start("eager", script="waits.py"), *range(3, 10))
    assert outcomes(run) == {"remote_hit": 7}


def test_fetching_ahead_follows_only_the_shortcuts_that_fit(server):
    remote, made = Directory(f"{server.folder}/{server.path}"), {}
    for target, n in itertools.product(("sm_90a", "sm_100a"), range(6)):
        parts = {"target": target, "argument n": str(n)}
        entry, shortcut = made[target, n] = Key("ir", parts).address, Key("call", parts).address
        remote.put(entry, entries.pack(entries.Header(entry), {}))
        header = entries.Header(shortcut, kind="shortcut", parts=parts, meta={"entry": entry.name})
        remote.put(shortcut, entries.pack(header, {}))
    kernelcache.configure(remote=server.variables()["KERNELCACHE_REMOTE"], remote_timeout=30)
    store = open_store(kernelcache._host.settings.config.settings())
    for n in range(3):
        assert all(store.get(address) for address in reversed(made["sm_90a", n]))
    wait_until(lambda: all(map(store.directory.has, (made["sm_90a", n][0] for n in range(6)))))
    wait_until(lambda: all(store.directory.has(shortcut) for _, shortcut in made.values()))
    assert not any(store.directory.has(made["sm_100a", n][0]) for n in range(6))


def test_two_kernels_do_not_bring_their_family(fleet):
    fleet.run("first", *range(10))
    fleet.run("modest", 0, 1)
    wait_until(lambda: not fleet.helpers("modest"))
    assert len(fleet.entries("modest")) == 2


def test_a_warm_host_asks_nobody_and_loads_no_library(fleet):
    fleet.project.write(
        "modules.py",
        """
        import sys, kernels, probe
        kernels.kernel(1)
        names = "obstore", "redis", "cryptography", "kernelcache._store."
        probe.report(sorted(name for name in sys.modules if name.startswith(names)))
        """,
    )
    cold = fleet.start("a", script="modules.py", **servers.shared("minio").variables()).finish()
    assert not {"obstore", "redis", "cryptography"} & set(cold.result)
    asked = []
    with servers.Listener(asked.append) as listener:
        variables = servers.s3_variables(listener.port, "any")
        assert fleet.run("a", 1, **variables).compiles == 0
    assert not asked
    alone = fleet.start("a", script="modules.py", remote=None).finish().result
    assert not [n for n in alone if n.endswith(("_remote", "shared", "signing", "bundle"))]


def test_read_mode_reads_and_writes_nothing(fleet, server):
    fleet.run("writer", 1)
    before = server.count("entries")
    run = fleet.run("reader", 1, 2, remote_mode="read")
    assert outcomes(run) == {"remote_hit": 1, "compiled": 1}
    typo = fleet.run("typist", 3, remote_mode="readonly")
    assert "expected read or readwrite. Only reading" in typo.warnings[0]
    assert (server.count("entries"), server.count("leases")) == (before, 0)


def test_a_host_with_no_writable_folder_still_shares(fleet):
    fleet.project.write("input", "")  # so that the entry has a manifest
    fleet.project.edit("kernels.py", "probe.compiled()", "probe.compiled(), open('input').close()")
    fleet.folder("full").write_text("a file in the folder's place")
    assert fleet.run("full", 1).compiles == 1
    assert outcomes(fleet.run("full", 1)) == {"remote_hit": 1}


@each_store
def test_a_new_host_says_why_the_remote_did_not_serve_it(fleet):
    fleet.run("old", 1)
    fleet.project.edit("kernels.py", "0.01", "0.02")
    assert "kernels.py changed" in reason(fleet.run("new", 1))


WORKERS = """
    import multiprocessing, os, sys, kernels

    def work(n):
        assert kernels.kernel(0) + kernels.kernel(n) == b"kernel 0kernel %d" % n

    if sys.argv[1] == "after a request":
        kernels.kernel(0)
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in (1, 2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    if os.fork() == 0:
        work(3)
        os._exit(0)
    assert os.wait()[1] == 0
    try:
        os.wait()
    except ChildProcessError:  # we have left it no child to wait for
        kernels.main([4])
"""


@pytest.mark.parametrize(
    ("kind", "when"),
    [("minio", "after a request"), ("valkey", "after a request"), ("minio", "first")],
)
def test_forked_workers_fetch_and_upload(fleet, server, when):
    fleet.project.write("workers.py", WORKERS)
    run = checked(fleet.start("a", when, script="workers.py"), 4)
    assert (run.compiles, run.warnings) == (5, [])
    wait_until(lambda: not fleet.helpers("a"))
    assert fleet.run("b", *range(5)).compiles == 0


@pytest.mark.parametrize("kind", ["minio"])
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_an_upload_is_off_the_callers_path_and_outlives_it(fleet, server, ending):
    fleet.project.write(
        "ends.py",
        f"""
        import os, kernels
        kernels.main([1])
        {ending}
        """,
    )
    fleet.hold()
    started = fleet.start("a", script="ends.py")
    wait_until(fleet.is_holding)
    with server.frozen():
        fleet.let_go()
        wait_until(lambda: started.so_far().results)
        if ending != "pass":
            started.finish()
    assert checked(started, 1).warnings == []
    if ending != "pass":
        wait_until(lambda: not fleet.helpers("a"))
    assert server.count("entries") == 2  # with the list of its sources


def test_threads_share_a_remote_helper_and_a_wait_holds_up_no_other(fleet):
    fleet.project.write(
        "threads.py",
        """
        import os, threading, kernels
        waiter = threading.Thread(target=kernels.kernel, args=(1,))
        waiter.start()
        kernels.kernel(2)
        os.unlink("holding")
        waiter.join()
        kernels.main([1, 2])
        """,
    )
    fleet.hold()
    holder = fleet.start("a", 1)
    wait_until(fleet.is_holding)
    assert checked(fleet.start("b", script="threads.py"), 1, 2).compiles == 1
    assert checked(holder, 1).compiles == 1


def test_redis_keys_expire_and_a_hit_renews_them(project):
    server = servers.shared("valkey")
    url = server.variables()["KERNELCACHE_REMOTE"]
    fleet = Fleet(project, PATIENT)
    fleet.run("a", 1, remote=f"{url}&expiry=1h")

    def lives():
        return sorted(server.client.ttl(key) for key in server.client.keys(f"{server.path}:*"))

    assert lives()[0] > 3000 and lives()[-1] <= 3600
    fleet.run("b", 1, remote=url)
    assert lives()[-1] > 29 * 86400
    for slip in ("soon", "30"):
        (warning,) = fleet.run(slip, 1, remote=f"{url}&expiry={slip}").warnings
        assert "bad expiry" in warning and servers.PASSWORD not in warning


def test_redis_over_tls(project, tmp_path):
    with servers.running("valkey over TLS", tmp_path) as server:
        fleet = Fleet(project, server.variables() | PATIENT)
        assert [fleet.run(host, 1).compiles for host in "ab"] == [1, 0]


@each_store
def test_push_and_pull(fleet, server):
    fleet.run("offline", 1, 2, 3, remote=None)
    assert fleet.cli("offline", "push", "--json").json()["pushed"] == 4
    assert "Pushed 0 entries" in fleet.cli("offline", "push").stdout
    assert fleet.cli("new", "pull", "--json").json()["pulled"] == 4
    assert outcomes(fleet.run("new", 1, 2, 3, remote=None)) == {"disk_hit": 3}

    server.damage()
    run = fleet.cli("newer", "pull", "--json", check=False)
    assert (run.status, run.json()["pulled"], len(run.json()["left_out"])) == (1, 0, 4)
    assert fleet.cli("offline", "push", "--force", "--json").json()["pushed"] == 4
    assert fleet.run("newer", 1, 2, 3).compiles == 0


def test_push_and_pull_show_progress_on_a_terminal(fleet):
    fleet.run("a", 1, remote=None)
    script = "import pty, sys; pty.spawn([sys.executable, '-m', 'kernelcache', sys.argv[1]])"
    for host, command in (("a", "push"), ("b", "pull")):
        run = fleet.project.run("-c", script, command, env=fleet.variables(host, TERM="xterm"))
        assert f"{command.title()}ing" in run.stdout and "100%" in run.stdout


@each_store
def test_rm_withdraws_from_the_remote(fleet, server):
    key = fleet.run("a", 1, 2, 3).result["events"][0]["entry"]
    dry = fleet.cli("a", "rm", "--remote", "kernel", "--dry-run").stdout
    assert "Would withdraw 4 entries" in dry and server.count("entries") == 4
    done = fleet.cli("a", "rm", "--remote", key[:20], "--json").json()
    assert (done["withdrawn"], done["removed_files"]) == (1, 1)
    assert outcomes(fleet.run("b", 1, 2, remote_mode="read")) == {"compiled": 1, "remote_hit": 1}
    # From a host that has never seen the function.
    assert fleet.cli("admin", "rm", "--remote", "other", check=False).status == 1
    assert "Withdrew 3 entries" in fleet.cli("admin", "rm", "--remote", "kernel").stdout
    assert server.count("entries") == 0


@pytest.mark.parametrize("kind", ["minio", "valkey"])
def test_doctor_checks_the_remote(fleet, server):
    def doctor(**settings):
        run = fleet.cli("a", "doctor", "--json", check=False, adapters="none", **settings)
        assert "pa55word" not in run.stdout + run.stderr
        return run.status, {c["name"]: (c["status"], c["detail"]) for c in run.json()["checks"]}

    status, checks = doctor()
    assert status == 0 and "can be read and written" in checks["remote"][1]
    assert server.count("leases") == 0
    broken = {"read_only": "/no/such/layer", "trusted_keys": "/no/such/key"}
    status, checks = doctor(**server.variables(password="wrong-pa55word"), **broken)
    assert status == 1
    assert {checks[name][0] for name in ("remote", "read-only", "keys")} == {"fault"}


def test_commands_name_what_is_missing(fleet):
    def error(*args, **settings):
        run = fleet.cli("a", *args, check=False, **settings)
        assert run.status == 1 and "Traceback" not in run.stderr
        return run.stderr

    assert "Set KERNELCACHE_REMOTE" in error("pull", remote=None)
    assert "KERNELCACHE_REMOTE_MODE is read" in error("push", remote_mode="read")
    assert "expected a URL" in error("pull", remote="ftp://somewhere")
    assert "connection refused" in error("pull", **servers.s3_variables(servers.free_port(), "x"))


def test_verify_withdraws_a_stale_shortcut_from_the_remote(fleet):
    project = fleet.project
    project.write(
        "random_bytes.py",
        """
        import kernelcache, os, probe
        probe.report(kernelcache.jit_cache(lambda: os.urandom(16).hex())())  # it is no input
        """,
    )
    old = fleet.start("a", script="random_bytes.py").finish().result
    assert "stale" in fleet.start("b", script="random_bytes.py", verify=1).finish().warnings[0]
    assert fleet.start("c", script="random_bytes.py").finish().result != old


def test_tuning_results_are_shared_too(fleet):
    fleet.project.write(
        "tunes.py",
        """
        import sys, probe
        import tunings

        def tune():
            probe.compiled()
            return sys.argv[1], sys.argv[1]

        probe.report(tunings.tuned("gemm", tune))
        """,
    )
    runs = [fleet.start(host, host, script="tunes.py").finish() for host in "ab"]
    assert [(run.result, run.compiles) for run in runs] == [("a", 1), ("a", 0)]


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_are_asked_through_their_own_variables(project, scheme):
    """No real server: a stand-in that refuses everything notes what it was asked for."""
    asked = []

    def refuse(connection):
        asked.append(connection.recv(65536).split()[:2])
        connection.sendall(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")

    with servers.Listener(refuse) as listener:
        fleet = Fleet(project, servers.cloud_variables(scheme, listener.port) | PATIENT)
        run = fleet.run("a", 1, remote=f"{scheme}://kernels/team")
    assert len(run.warnings) == 1 and "403" in run.warnings[0]
    verb, path = asked[0]
    assert verb == b"GET" and path.startswith(b"/kernels/team") and b"entries" in path


@pytest.mark.dsl
@needs("cutlass", "numpy")
@pytest.mark.parametrize("kind", ["minio"])
@pytest.mark.slow
def test_a_cute_kernel_runs_on_a_host_that_never_compiled_it(fleet):
    fleet.project.write("scale.py", CUTE_PROGRAM)

    def run(host, **settings):
        finished = fleet.start(host, script="scale.py", **settings).finish()
        return [*finished.result, finished.compiles, finished.warnings]

    assert run("a") == [[3], "compiled", True, 1, []]
    assert run("b") == [[3], "remote_hit", False, 0, []]
    fleet.cli("b", "bundle", "cute.bundle", "--dsl", "cute")
    fleet.folder("c").write_text("a file in the folder's place")
    assert run("c", remote=None, read_only="cute.bundle") == [[3], "disk_hit", False, 0, []]


@needs("triton")
@pytest.mark.parametrize("kind", ["valkey"])
@pytest.mark.slow
def test_an_unchanged_triton_program_is_warm_on_a_new_host(fleet):
    fleet.project.write(
        "fill.py",
        """
        from triton_probe import *
        no_gpu()

        @triton.jit
        def fill(out):
            tl.store(out, 111)

        report(fill.warmup(Pointer(), grid=(1,)).asm["cubin"].hex())
        """,
    )

    def run(host, **settings):
        own = dict.fromkeys(("TRITON_CACHE_DIR", "TRITON_HOME"), fleet.project.base / host)
        return fleet.project.run_cached("fill.py", env=fleet.variables(host, **own, **settings))

    first, second = run("a"), run("b")
    fleet.cli("b", "bundle", "triton.bundle", "--dsl", "triton", "--target", "sm_90a")
    third = run("c", remote=None, read_only="triton.bundle")
    assert [(r.compiles, r.warnings) for r in (first, second, third)] == [(1, []), (0, []), (0, [])]
    assert first.result == second.result == third.result
