"""With trusted keys set, nothing from elsewhere is used unless it is signed for that very key."""

import hashlib
import stat

import pytest
import servers
from harness import needs
from hosts import CUTE_PROGRAM, Fleet, outcomes, reason

import kernelcache
from kernelcache._model import entry as entries
from kernelcache._model.key import Address
from kernelcache._store import signing

pytestmark = needs("cryptography")


@pytest.fixture(scope="module")
def keys():
    """The settings of a signer, of a host that trusts it, and of a signer that nobody trusts."""
    secret, public = signing.generate()
    return {"signing_key": secret}, {"trusted_keys": public}, {"signing_key": signing.generate()[0]}


@pytest.fixture
def fleet(project):
    return Fleet(project, {"KERNELCACHE_REMOTE_TIMEOUT": "30"})


def kernels(paths):
    return [path for path in paths if b'"kind":"result"' in path.read_bytes()]


def test_keygen_makes_a_pair_that_works_and_never_overwrites(fleet):
    root = fleet.project.root
    said = fleet.cli("a", "keygen").stdout
    secret, public = ((root / f"kernelcache.key{end}").read_text().strip() for end in ("", ".pub"))
    assert public in said and secret not in said
    assert stat.S_IMODE((root / "kernelcache.key").stat().st_mode) == 0o600
    assert "never overwritten" in fleet.cli("a", "keygen", check=False).stderr

    fleet.run("a", 1, signing_key="kernelcache.key")
    for trusted in ("kernelcache.key.pub", f"{signing.generate()[1]}, {public}"):
        run = fleet.run("b", 1, read_only=fleet.folder("a"), trusted_keys=trusted)
        assert (run.compiles, run.warnings) == (0, [])


@pytest.mark.parametrize("way", ["folder", "bundle", "import", "remote", "earlier fetch", "pull"])
def test_only_signed_entries_are_used_however_they_came(fleet, keys, way):
    signer, trusting, stranger = keys
    remote = servers.shared("minio" if way == "remote" else "mount").variables()
    given = remote if way in ("remote", "earlier fetch", "pull") else {}
    for number, settings in enumerate((signer, {}, stranger), 1):
        fleet.run("maker", number, **settings, **given)
    if way in ("bundle", "import"):
        fleet.cli("maker", "bundle", "all")
    given = {"folder": {"read_only": fleet.folder("maker")}, "bundle": {"read_only": "all"}}
    given = (given | {"remote": remote}).get(way, {})
    # These happen before any key is trusted.
    if way == "import":
        fleet.cli("user", "import", "all")
    elif way == "pull":
        fleet.cli("user", "pull", **remote)
    elif way == "earlier fetch":
        assert fleet.run("user", 1, 2, 3, **remote).compiles == 0

    run = fleet.run("user", 1, 2, 3, **trusting, **given)
    assert [event["compiled"] for event in run.result["events"]] == [False, True, True]
    assert "is not signed" in run.result["events"][1]["reason"]
    assert "a key that is not trusted" in run.result["events"][2]["reason"]
    assert len(run.warnings) == 1 and "KERNELCACHE_TRUSTED_KEYS" in run.warnings[0]
    # What it compiled itself needs no signature.
    again = fleet.run("user", 1, 2, 3, **trusting, **given)
    assert (again.compiles, again.warnings) == (0, [])


@pytest.mark.parametrize("forgery", ["other content", "other key"])
def test_a_signature_cannot_be_moved(fleet, keys, forgery):
    signer, trusting, _ = keys
    fleet.run("maker", 1, 2, **signer)
    paths = {
        entries.Entry(p.read_bytes()).payload("data"): p for p in kernels(fleet.entries("maker"))
    }
    victim = paths[b"kernel 1"]
    model = entries.Entry(
        (victim if forgery == "other content" else paths[b"kernel 2"]).read_bytes()
    )
    body = model.with_signature(b"")[:-34].replace(b"kernel 1", b"kernel 2")
    body = body.replace(model.header.address.name.encode(), victim.name.encode())
    sealed = entries.Entry(
        body + hashlib.sha256(body).digest() + b"\0\0", Address.parse(victim.name)
    )
    victim.write_bytes(sealed.with_signature(model.signature))

    layer = {"read_only": fleet.folder("maker")}
    assert fleet.start("naive", 1, **layer).finish().result["kernels"] == ["kernel 2"]
    assert "does not fit" in reason(fleet.run("user", 1, **layer, **trusting))


def test_push_and_bundle_sign_nothing(fleet, keys):
    signer, trusting, _ = keys
    first, second = servers.shared("mount").variables(), servers.shared("mount").variables()
    fleet.run("anyone", 1, **first)
    assert outcomes(fleet.run("ci", 1, 2, **first, **signer)) == {"remote_hit": 1, "compiled": 1}
    assert "1 not signed" in fleet.cli("ci", "push", **second, **signer).stdout
    fleet.cli("ci", "bundle", "all", **signer)
    for host, source in (("a", second), ("b", {"read_only": "all"})):
        run = fleet.run(host, 1, 2, **source, **trusting)
        assert [event["compiled"] for event in run.result["events"]] == [True, False]


def test_import_and_pull_leave_out_what_is_not_trusted(fleet, keys):
    signer, trusting, _ = keys
    remote = servers.shared("mount").variables()
    fleet.run("maker", 1, **signer, **remote)
    fleet.run("maker", 2, **remote)
    fleet.cli("maker", "bundle", "all")
    for host, command in (("a", ["import", "all"]), ("b", ["pull"])):
        run = fleet.cli(host, *command, check=False, **trusting, **remote)
        assert run.status == 1 and "it is not signed" in run.stdout
        assert len(kernels(fleet.entries(host))) == 1


def test_a_signer_replaces_an_unsigned_entry_and_never_the_other_way(fleet, keys):
    signer, trusting, _ = keys
    remote = servers.shared("mount").variables()
    fleet.run("anyone", 1, **remote)
    assert fleet.run("ci", 1, **remote, **signer, **trusting).compiles == 1
    assert fleet.run("anyone", 1, **remote, recompile=1).compiles == 1
    assert outcomes(fleet.run("user", 1, **remote, **trusting)) == {"remote_hit": 1}


def test_a_signer_uses_its_own_entries_whoever_it_trusts(fleet, keys):
    _, trusting, stranger = keys
    assert [fleet.run("a", 1, **stranger, **trusting).compiles for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "trusted", ["kernelcache-public-12", "/no/such/file", ",", "secret", "bare"]
)
def test_a_mistake_in_the_trusted_keys_trusts_nobody(fleet, keys, trusted):
    signer, trusting, _ = keys
    fleet.run("maker", 1, **signer)
    if trusted == "bare":  # a machine without the library
        fleet.project.write("cryptography.py", "raise ModuleNotFoundError")
    value = {"secret": signer["signing_key"], "bare": trusting["trusted_keys"]}.get(
        trusted, trusted
    )
    run = fleet.run("user", 1, read_only=fleet.folder("maker"), trusted_keys=value)
    assert run.compiles == 1
    assert ("pip install cryptography" if trusted == "bare" else "TRUSTED_KEYS") in run.warnings[0]
    assert signer["signing_key"][-20:] not in run.stdout + run.stderr


def test_a_missing_signing_key_costs_one_warning(fleet):
    run = fleet.run("a", 1, 2, signing_key="/no/such/file")
    assert len(run.warnings) == 1 and "new entries are not signed" in run.warnings[0]
    assert fleet.run("a", 1, 2).compiles == 0


def test_the_signing_key_is_never_shown(keys):
    secret = keys[0]["signing_key"]
    kernelcache.configure(signing_key=secret)
    with pytest.raises(ValueError, match="64 hex digits") as raised:
        kernelcache.configure(signing_key=secret[:-1])
    assert secret[-30:-1] not in repr(kernelcache._host.settings.config.settings()) + str(
        raised.value
    )


def test_a_tuning_result_needs_a_signature_too(fleet, keys):
    signer, trusting, _ = keys
    fleet.project.write(
        "tunes.py",
        """
        import sys, probe
        import tunings
        tune = lambda: (sys.argv[1], sys.argv[1])
        probe.report(tunings.tuned("gemm", tune))
        """,
    )

    def winner(host, **settings):
        return fleet.start(host, host, script="tunes.py", **settings).finish().result

    winner("anyone"), winner("ci", **signer)
    assert winner("a", read_only=fleet.folder("anyone"), **trusting) == "a"
    assert winner("b", read_only=fleet.folder("ci"), **trusting) == "ci"


@needs("cutlass", "numpy")
@pytest.mark.slow
def test_a_shortcut_and_its_entry_each_need_a_signature(fleet, keys):
    signer, trusting, _ = keys
    fleet.project.write("scale.py", CUTE_PROGRAM)
    fleet.start("maker", script="scale.py", **signer).finish()
    for kind, expected in (
        ("shortcut", [[3], "disk_hit", True]),
        ("result", [[3], "compiled", True]),
    ):
        (path,) = (
            p for p in fleet.entries("maker") if f'"kind":"{kind}"'.encode() in p.read_bytes()
        )
        signed = path.read_bytes()
        path.write_bytes(entries.Entry(signed).with_signature(b""))
        settings = {"read_only": fleet.folder("maker"), **trusting}
        run = fleet.start(kind, script="scale.py", **settings).finish()
        assert (run.result, run.compiles) == (expected, int(kind == "result"))
        path.write_bytes(signed)
