"""The remote never fails or stalls the job, and correctness never depends on a lease."""

import contextlib
import os
import signal
import time

import pytest
import servers
from harness import needs, wait_until
from hosts import Fleet, checked, outcomes, reason

import kernelcache

pytestmark = needs("obstore", "redis")
each_store = pytest.mark.parametrize("kind", servers.KINDS)
each_server = pytest.mark.parametrize("kind", ["minio", "valkey"])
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


def start_holder(fleet, host="holder", **settings):
    fleet.hold()
    holder = fleet.start(host, 1, **settings)
    wait_until(fleet.is_holding)
    return holder


@contextlib.contextmanager
def waiting(fleet, server, hosts, **settings):
    """Yields once each of these hosts has looked at the lease twice."""
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(servers.Relay(server.port)) for _ in hosts]
        started = [
            fleet.start(host, 1, **server.variables(relay.port), **settings)
            for host, relay in zip(hosts, relays, strict=True)
        ]
        for relay in relays:
            wait_until(
                lambda r=relay: sum(v == "GET" and "leases" in n for v, n in r.requests()) > 1
            )
        yield started


def assert_no_password(fleet, *runs):
    stored = [p.read_bytes() for p in fleet.project.base.glob("host-*/**/*") if p.is_file()]
    said = "".join(run.stdout + run.stderr for run in runs).encode()
    assert not [text for text in (said, *stored) if b"pa55word" in text]


@each_server
def test_one_waiter_takes_over_from_a_holder_that_is_killed(fleet, server):
    holder = start_holder(fleet)
    with waiting(fleet, server, "abc") as waiters:
        holder.process.kill()
        runs = [checked(waiter, 1) for waiter in waiters]
    assert sum(run.compiles for run in runs) == 1
    assert outcomes(*runs) == {"compiled": 1, "waited": 2}


@pytest.mark.slow
def test_the_lease_of_a_dead_host_expires_and_a_live_one_is_renewed(project):
    """All stores at once, since this takes as long as a lease lasts."""
    fleet, cases = Fleet(project, PATIENT), {}
    for kind in servers.KINDS:
        for fate in ("lives", "dies"):
            variables = servers.shared(kind).variables()
            host = f"{kind}-{fate}"
            holder = start_holder(fleet, host, **variables)
            # The next holder needs the name, and this one must go on waiting.
            holder.process.send_signal(signal.SIGSTOP)
            fleet.let_go()
            if fate == "dies":
                fleet.kill_helpers(host)
                holder.process.kill()
            cases[host] = holder, variables
    # Those that wait for a live holder start first, and so have waited longer than the others.
    order = sorted(cases, key=lambda host: host.endswith("dies"))
    waiters = {host: fleet.start(f"{host}-waiter", 1, **cases[host][1]) for host in order}
    # Of two that wait for a dead host, one must take its lease over, and the other wait again.
    dead = order[len(servers.KINDS) :]
    rivals = {host: fleet.start(f"{host}-rival", 1, **cases[host][1]) for host in dead}
    for host in reversed(order):
        if host in dead:
            runs = [checked(started[host], 1) for started in (waiters, rivals)]
            assert outcomes(*runs)["compiled"] == sum(run.compiles for run in runs) == 1, host
            assert [run.warnings for run in runs] == [[], []]
        else:
            cases[host][0].process.send_signal(signal.SIGCONT)
    for host in order[: len(servers.KINDS)]:
        assert checked(cases[host][0], 1).compiles == 1
        assert outcomes(checked(waiters[host], 1)) == {"waited": 1}


def test_writes_go_to_the_new_primary_after_a_failover(project, tmp_path_factory):
    """As with a managed Redis, the address leads elsewhere and old connections stay open."""
    with contextlib.ExitStack() as stack:
        old, new = (
            stack.enter_context(servers.running("valkey", tmp_path_factory.mktemp(name)))
            for name in ("old", "new")
        )
        new.path = old.path
        address = stack.enter_context(servers.Relay(old.port))
        fleet = Fleet(project, old.variables(address.port) | PATIENT)
        project.write(
            "later.py",
            """
            import os, time, kernels
            kernels.kernel(1)
            while not os.path.exists("failed-over"):
                time.sleep(0.01)
            kernels.main([2, 3])
            """,
        )
        job = fleet.start("a", script="later.py")
        wait_until(lambda: old.count("entries") and not old.count("leases"))
        old.client.config_set("masterauth", servers.PASSWORD)
        old.client.replicaof("127.0.0.1", new.port)
        address.lead_to(new.port)
        project.write("failed-over", "")
        assert checked(job, 2, 3).warnings == []
        assert outcomes(fleet.run("b", 2, 3)) == {"remote_hit": 2}


def test_the_wait_for_a_lease_is_bounded(fleet):
    holder = start_holder(fleet)
    run = fleet.run("impatient", 1, lock_timeout="0.3")
    assert outcomes(run) == {"lock_timeout": 1}
    assert len(run.warnings) == 1 and "KERNELCACHE_LOCK_TIMEOUT" in run.warnings[0]
    fleet.let_go()
    checked(holder, 1)


def test_a_lease_from_long_ago_holds_nobody_up(fleet, server):
    holder = start_holder(fleet)
    fleet.kill_helpers("holder")
    holder.process.kill()
    (lease,) = server.files("leases")
    os.utime(lease, (0, 0))
    assert outcomes(fleet.run("later", 1, lock_timeout="0")) == {"compiled": 1}
    assert server.count("leases") == 0


@pytest.mark.parametrize("kind", ["valkey"])
def test_a_host_that_only_reads_waits_for_a_writer(fleet, server):
    holder = start_holder(fleet)
    with waiting(fleet, server, "r", remote_mode="read") as (reader,):
        fleet.let_go()
        assert outcomes(checked(reader, 1)) == {"waited": 1}
    checked(holder, 1)


def test_a_compile_that_raises_leaves_no_lease(fleet, server):
    fleet.project.edit("kernels.py", "return b", "return 1 / 0, b")
    run = fleet.start("a", 1).finish(check=False)
    assert "ZeroDivisionError" in run.stderr
    assert (server.count("leases"), server.count("entries")) == (0, 0)


def test_hosts_do_not_queue_up_for_a_result_that_is_never_stored(fleet):
    """The third and fourth can finish only if they compile at the same time."""
    fleet.project.write(
        "unstorable.py",
        """
        import glob, os, time, kernelcache

        @kernelcache.jit_cache
        def kernel():
            open(f"in-{os.getpid()}", "w").close()
            turn = len(glob.glob("in-*"))
            while turn > 2 and len(glob.glob("in-*")) < 4:
                time.sleep(0.01)
            time.sleep(1.5 * (turn <= 2))
            return object()

        kernel()
        """,
    )
    runs = [one.finish() for one in [fleet.start(host, script="unstorable.py") for host in "abcd"]]
    assert not [warning for run in runs for warning in run.warnings if "gave up" in warning]


@each_server
@pytest.mark.slow
def test_the_server_restarts_while_a_host_compiles(project, tmp_path, kind):
    with servers.running(kind, tmp_path) as server:
        fleet = Fleet(project, server.variables() | PATIENT)
        fleet.run("early", 2)
        project.write(
            "patient.py",
            """
            import os, time, kernels
            kernels.kernel(1)
            while not os.path.exists("back"):
                time.sleep(0.01)
            kernels.main([1, 2])
            """,
        )
        holder = start_holder(fleet)
        with waiting(fleet, server, "w") as (waiter,):
            server.stop()
            run = checked(waiter, 1)
        assert (run.compiles, len(run.warnings)) == (1, 1)

        # This one finds it down, pauses, and comes back to it: its upload arrives after all.
        during = fleet.start("during", script="patient.py")
        wait_until(lambda: during.so_far().compiles)
        server.start()
        wait_until(lambda: time.sleep(0.5) or server.count("entries") == 3)
        fleet.let_go()
        checked(holder, 1)
        time.sleep(2)  # pauses vary a little, and reading has its own
        project.write("back", "")
        run = checked(during, 1, 2)
        assert (run.compiles, len(run.warnings)) == (1, 1)
        assert outcomes(run)["remote_hit"] == 1


@each_server
def test_a_server_that_hangs_is_asked_once(fleet, server):
    fleet.run("first", 1)
    with servers.Relay(server.port) as relay, server.frozen():
        run = fleet.run("a", *range(20), remote_timeout="0.5", **server.variables(relay.port))
    assert (run.compiles, len(run.warnings)) == (20, 1)
    assert "no answer in 0.5 s" in run.warnings[0] and "could not be read" in reason(run)
    # The others are the probe beside it, and the helper's last try after the job.
    assert 1 <= len(relay.clients) <= 3


@each_server
def test_the_exit_does_not_wait_for_a_server_that_hangs(fleet, server):
    holder = start_holder(fleet, remote_timeout="3")
    with server.frozen():
        fleet.let_go()
        assert len(checked(holder, 1).warnings) == 1
    wait_until(lambda: not fleet.helpers("holder"))
    assert fleet.run("b", 1).compiles == 0


def test_a_mount_that_hangs(fleet, server):
    fleet.run("first", 1)
    (entry,) = (p for p in server.files("entries") if b'"kind":"result"' in p.read_bytes())
    leases = server.folder / server.path / "leases-v1"
    os.mkfifo(leases / entry.name)  # opening it blocks, as a dead mount does
    entry.unlink()
    run = fleet.run("a", 1, remote_timeout="0.5")
    assert (run.compiles, len(run.warnings)) == (1, 1)


@each_server
def test_a_server_that_denies_access(fleet, server):
    variables = server.variables(password="wrong-pa55word")
    run = fleet.run("a", 1, 2, **variables)
    assert (run.compiles, len(run.warnings)) == (2, 1)
    assert "403" in run.warnings[0] or "invalid username-password" in run.warnings[0]
    commands = [fleet.cli("a", name, check=False, **variables) for name in ("push", "pull")]
    assert [command.status for command in commands] == [1, 1]
    assert_no_password(fleet, run, *commands)


@pytest.mark.parametrize("kind", ["minio"])
def test_a_bucket_that_does_not_exist_is_named(fleet):
    (warning,) = fleet.run("a", 1, remote="s3://misspelt", remote_mode="read").warnings
    assert "s3://misspelt" in warning and "NoSuchBucket" in warning


@pytest.mark.parametrize("kind", ["valkey"])
def test_a_host_that_may_not_write_goes_on_reading(fleet, server):
    fleet.run("writer", 2)
    rights = ["on", f">{servers.PASSWORD}", "~*", "+@read", "+@connection"]
    server.client.execute_command("ACL", "SETUSER", "reader", *rights)
    run = fleet.run("reader", 1, 2, **server.variables(user="reader"))
    assert outcomes(run) == {"compiled": 1, "remote_hit": 1}
    assert len(run.warnings) == 1 and "KERNELCACHE_REMOTE_MODE=read" in run.warnings[0]


@each_store
def test_damaged_bytes_are_never_loaded_and_one_compile_mends_them(fleet, server):
    fleet.run("first", 1, 2)
    server.damage()
    run = fleet.run("a", 1, 2)
    assert (run.compiles, len(run.warnings)) == (2, 1)
    assert "is damaged" in reason(run)
    assert fleet.run("b", 1, 2).compiles == 0


def test_an_entry_under_another_name_is_not_served(fleet, server):
    fleet.run("first", 1, 2)
    one, two = (p for p in server.files("entries") if b'"kind":"result"' in p.read_bytes())
    two.write_bytes(one.read_bytes())
    assert fleet.run("a", 1, 2).compiles == 1


def test_the_remote_mends_a_damaged_local_entry(fleet):
    fleet.run("a", 1)
    for path in fleet.entries("a"):
        path.write_bytes(path.read_bytes()[:-9])
    run = fleet.run("a", 1)
    assert (run.compiles, len(run.warnings)) == (0, 1)
    assert outcomes(fleet.run("a", 1)) == {"disk_hit": 1}


@each_server
@pytest.mark.parametrize("answer", [None, b"\xff\0garbage\r\n" * 9], ids=["down", "garbage"])
def test_a_server_that_is_down_or_talks_nonsense(fleet, server, answer):
    with servers.Listener(lambda c: (c.recv(65536), c.sendall(answer))) as listener:
        run = fleet.run(
            "a", 1, 2, **server.variables(listener.port if answer else servers.free_port())
        )
    assert (run.compiles, len(run.warnings)) == (2, 1)
    assert_no_password(fleet, run)


def test_the_job_outlives_its_remote_helper(fleet, server):
    holder = start_holder(fleet)
    fleet.kill_helpers("holder")
    wait_until(lambda: not fleet.helpers("holder"))
    fleet.let_go()
    checked(holder, 1)
    assert server.count("entries") == 2


@pytest.mark.parametrize(
    ("url", "library"), [("s3://b", "obstore"), ("redis://127.0.0.1:1", "redis")]
)
def test_a_missing_extra_gives_its_install_command(project, url, library):
    fleet = Fleet(project, servers.s3_variables(servers.free_port(), "x"))
    project.write(f"{library}.py", f"raise ModuleNotFoundError('No module named {library}')")
    (warning,) = fleet.run("a", 1, 2, remote=url).warnings
    assert f"pip install {library}" in warning
    assert f"pip install {library}" in fleet.cli("a", "pull", check=False, remote=url).stderr


@pytest.mark.parametrize(
    "url",
    [
        "redis:/:pa55word@127.0.0.1",
        "redis://:pa55word/x@127.0.0.1",
        "s3://id:pa55word@bucket",
        "az://container?sig=pa55word",
        "file://pa55word",
    ],
)
def test_a_bad_url_is_not_repeated(monkeypatch, caplog, url):
    with pytest.raises(ValueError, match="KERNELCACHE_REMOTE") as raised:
        kernelcache.configure(remote=url)
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    assert kernelcache._host.settings.config.settings().remote is None
    assert "ignoring KERNELCACHE_REMOTE" in caplog.text
    assert "pa55word" not in caplog.text + str(raised.value)


@pytest.mark.parametrize(
    "url", ["redis://u:p@55word@127.0.0.1/1", "redis://127.0.0.1/1?password=p"]
)
def test_settings_print_without_the_password(url):
    with kernelcache.override(remote=url):
        assert "remote=redis://127.0.0.1/1," in repr(kernelcache._host.settings.config.settings())
