"""`bundle` and `import`, and the bundle format."""

import hashlib
import os
import shutil
import struct
import time

import pytest
from harness import TESTS
from hosts import Fleet, outcomes
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelcache
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Key
from kernelcache._store import bundle
from kernelcache._store.local.directory import Directory

FIXTURE = TESTS / "fixtures/bundle-v1"
START = struct.Struct(">19sHQQ32s")
ROW = struct.Struct(">8s32sQI")


@pytest.fixture
def fleet(project):
    return Fleet(project)


def stock(folder):
    """Entries of three functions, by a name for each. `gemm` has a shortcut and a source list."""
    directory, made = Directory(str(folder)), {}

    def add(name, address=None, **fields):
        address = made[name] = address or Key(name, {}).address
        directory.put(address, entries.pack(entries.Header(address, **fields), {"data": b"..."}))

    cute = {"op": "ops.gemm", "dsl": "cutedsl", "parts": {"target": "sm_90a", "sources": "abc"}}
    add("gemm", **cute)
    add("shortcut", kind="shortcut", meta={"entry": made["gemm"].name}, **cute | {"op": "wrapper"})
    add("dangling", kind="shortcut", meta={"entry": Key("gone", {}).address.name}, **cute)
    add("sources", entries.sources_address("abc"), kind="sources", op="ops.gemm")
    add("norm", op="ops.norm", dsl="triton", parts={"target": "sm_100"})
    add("tuning", op="tuning of ops.norm", dsl="triton", parts={"GPU model": "H100"})
    old = time.time() - 10 * 86400
    for name in made.keys() - {"norm"}:
        os.utime(folder / directory.relative(made[name]), (old, old))
    return made


def rewritten(data, change):
    """The bundle with other rows, and a checksum that fits them."""
    magic, version, _, start, _ = START.unpack_from(data)
    rows = b"".join(ROW.pack(*row) for row in change(list(ROW.iter_unpack(data[start:]))))
    head = START.pack(magic, version, len(rows) // ROW.size, start, hashlib.sha256(rows).digest())
    return head + data[START.size : start] + rows


def test_a_bundle_warms_another_host_and_is_reproducible(fleet):
    root = fleet.project.root
    fleet.run("a", 1, 2, 3)
    assert fleet.cli("a", "bundle", "one", "--json").json()["entries"] == 4
    fleet.run("b", 3, 4)
    assert fleet.cli("b", "import", "one", "--json").json() == {
        "imported": 2,
        "present": 2,
        "left_out": [],
    }
    assert outcomes(fleet.run("b", 1, 2, 3, 4)) == {"disk_hit": 4}

    # Another folder, other times, another order on the disk.
    fleet.cli("c", "import", "one")
    os.utime(fleet.entries("c")[0], (0, 0))
    fleet.cli("c", "bundle", "two", PYTHONHASHSEED="7")
    assert (root / "one").read_bytes() == (root / "two").read_bytes()


GEMM = {"gemm", "shortcut", "sources"}


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ([], GEMM | {"norm", "tuning"}),
        (["gemm"], GEMM),
        (["wrapper"], GEMM),
        (["ops.n*", "wrapper"], GEMM | {"norm"}),
        (["--dsl", "cute"], GEMM),
        (["--dsl", "triton"], {"norm", "tuning"}),
        (["--target", "90"], GEMM | {"tuning"}),
        (["--used-within", "7d"], {"norm"}),
        (["--dsl", "triton", "--target", "sm_90a"], {"tuning"}),
    ],
)
def test_a_selection_keeps_shortcuts_and_entries_together(project, selection, expected):
    made = stock(project.cache)
    project.cli("bundle", "part", *selection)
    assert set(bundle.Bundle(str(project.root / "part"))) == {made[name] for name in expected}


def test_bundle_says_what_is_wrong_and_leaves_no_file(project):
    made = stock(project.cache)
    for args, said in (
        (["out", "nothing"], "no entry in"),
        (["out", "--dsl", "tilelang"], "cutedsl, sm_100, sm_90a, triton"),
        (["missing/out"], "cannot write the bundle missing/out: no such file"),
        (["/dev/null"], "not a regular file"),
    ):
        run = project.cli("bundle", *args, check=False)
        assert run.status == 1 and said in run.stderr
    assert list(project.root.iterdir()) == []

    path = project.cache / Directory.relative(made["norm"])
    path.write_bytes(path.read_bytes().replace(b"...", b"!!!"))
    run = project.cli("bundle", "out", check=False)
    assert run.status == 1 and "its checksum is wrong" in run.stdout
    assert made["norm"] not in set(bundle.Bundle(str(project.root / "out")))


def test_a_slip_of_the_hand_loses_no_file_and_gets_a_hint(project):
    stock(project.cache)
    script = project.write("train.py", "mine")
    for args, said in (
        (["bundle", "train.py"], "is no bundle"),
        (["ls", "typo.bundle"], "no such file"),
        (["bundel"], "`kernelcache bundle`"),
        (["python", "train.py"], "`kernelcache run -- python train.py`"),
    ):
        assert said in project.cli(*args, check=False).stderr
    assert script.read_text() == "mine"


def test_ls_and_verify_read_a_bundle_in_place(project):
    stock(project.cache)
    project.cli("bundle", "all")
    shutil.rmtree(project.cache)
    assert len(project.cli("ls", "all", "--all", "--json").json()) == 5
    assert [row["op"] for row in project.cli("ls", "all", "gemm", "--json").json()] == ["ops.gemm"]
    assert project.cli("verify", "all", "--json").json()["checked"] == 5

    data = (project.root / "all").read_bytes()
    (project.root / "all").write_bytes(data.replace(b"...", b"!!!", 1))
    run = project.cli("verify", "all", "--json", check=False)
    assert (run.status, len(run.json()["damaged"])) == (1, 1)
    (project.root / "all").write_bytes(data[:-1])
    for command in ("ls", "verify"):
        assert "bundle all: it is cut short" in project.cli(command, "all", check=False).stderr
    assert not project.cache.exists()


def test_import_mends_the_cache_and_leaves_out_what_is_damaged(fleet):
    fleet.run("a", 1, 2)
    fleet.cli("a", "bundle", "good")
    data = (fleet.project.root / "good").read_bytes()
    (fleet.project.root / "bad").write_bytes(data.replace(b"kernel 2", b"kernel 7"))
    run = fleet.cli("b", "import", "bad", "--json", check=False)
    assert (run.status, run.json()["imported"], len(run.json()["left_out"])) == (1, 2, 1)

    for path in fleet.entries("b"):
        path.write_bytes(b"")
    assert fleet.cli("b", "import", "good", "--json").json()["imported"] == 3
    assert fleet.run("b", 1, 2).compiles == 0


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:10], "it is cut short"),
        (lambda data: data[:-1], "it is cut short"),
        (lambda data: data + b"\0", "its length is wrong"),
        (lambda data: data[:-1] + b"\xff", "its index is damaged"),
        (lambda data: b"PK" + data[2:], "it is not a bundle"),
        (lambda data: data[:20] + b"\2" + data[21:], "format version 2, and this release reads 1"),
        (lambda data: data[:21] + b"\xff" * 8 + data[29:], "and the limit is"),
    ],
)
def test_a_broken_bundle_gets_one_warning_that_names_it(tmp_path, caplog, spoil, said):
    path = tmp_path / "broken"
    path.write_bytes(spoil(FIXTURE.read_bytes()))
    kernelcache.configure(read_only=path)
    function = kernelcache.jit_cache(lambda n: b"%d" % n)
    assert [function(1), function(2)] == [b"1", b"2"]
    (warning,) = caplog.messages
    assert str(path) in warning and said in warning


def test_import_refuses_a_broken_bundle(project):
    (project.root / "cut").write_bytes(FIXTURE.read_bytes()[:-1])
    for name, said in (("cut", "it is cut short"), ("absent", "no such file"), (".", "not a reg")):
        run = project.cli("import", name, check=False)
        assert run.status == 1 and f"bundle {name}: " in run.stderr and said in run.stderr
    assert not project.cache.exists()


def test_rows_and_headers_cannot_reach_outside_or_claim_any_size(project):
    address = Key("bomb", {}).address
    good = entries.pack(entries.Header(address), {"data": b"\0" * 1000}, ["data"])

    def sealed(old, new):
        end = entries.header_end(good)
        header = good[entries.PREFIX_SIZE : end].replace(old, new)
        body = good[:14] + len(header).to_bytes(4, "big") + header + good[end:-34]
        return body + hashlib.sha256(body).digest() + b"\0\0"

    path = project.root / "odd"
    contents = [
        sealed(address.name.encode(), b"../../../../escaped"),
        sealed(b'"data",1000,', b'"data",1000000000000,'),
        *[good] * 3,
    ]
    bundle.write(
        str(path), [(address._replace(digest=f"{i:064}"), c) for i, c in enumerate(contents)]
    )

    def change(rows):
        (*name2, offset, _), (*name3, _, size) = rows[2:4]
        dots = (b"../../..", b"/escaped".ljust(32, b"/"), *rows[4][2:])
        return [*rows[:2], (*name2, offset, 2**32 - 1), (*name3, 2**63, size), dots]

    path.write_bytes(rewritten(path.read_bytes(), change))
    run = project.cli("import", "odd", "--json", check=False)
    assert (run.status, run.json()["imported"], len(run.json()["left_out"])) == (1, 0, 5)
    assert [p.name for p in project.base.rglob("*") if p.is_file()] == ["odd"]


@settings(max_examples=150, deadline=None, database=None)
@given(st.data())
def test_no_changed_byte_gives_other_content(tmp_path_factory, data):
    original = FIXTURE.read_bytes()
    changed = bytearray(original)
    changed[data.draw(st.integers(0, len(original) - 1))] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.getbasetemp() / "changed-bundle"
    path.write_bytes(changed)
    sound = bundle.Bundle(str(FIXTURE))
    try:
        opened = bundle.Bundle(str(path))
    except bundle.BadBundle:
        return
    for address in opened:
        try:
            entry = entries.Entry(opened.get(address), address)
        except BadEntry:
            continue
        assert entry.checksum == entries.Entry(sound.get(address)).checksum


def test_the_first_format_is_still_read_and_written(project):
    """One of its entries is signed, by a key that was thrown away."""
    public = "kernelcache-public-8c6c51f3daf8bad29dd3143a348d5a28d59305f1929d0845f1d23ea79502751d"
    opened = bundle.Bundle(str(FIXTURE))
    found = sorted(entries.Entry(opened.get(a), a).payload("data") for a in opened)
    assert found == [b"plain", b"signed"]
    project.cli("import", FIXTURE)
    project.cli("bundle", "again")
    assert (project.root / "again").read_bytes() == FIXTURE.read_bytes()

    pytest.importorskip("cryptography")
    shutil.rmtree(project.cache)
    run = project.cli(
        "import", FIXTURE, "--json", check=False, env={"KERNELCACHE_TRUSTED_KEYS": public}
    )
    assert run.json()["imported"] == 1
    assert [item["problem"] for item in run.json()["left_out"]] == ["it is not signed"]
    run = project.cli("verify", FIXTURE, check=False, env={"KERNELCACHE_TRUSTED_KEYS": public})
    assert run.status == 1 and "it is not signed" in run.stdout
