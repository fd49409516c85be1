"""Bundles by URL: on nginx, in MinIO and in a registry."""

import base64
import functools
import hashlib
import json
import os
import shutil
import sys
import tarfile

import pytest
import servers
from command_line import in_terminal
from harness import Project, needs
from hosts import Fleet, checked, outcomes

import kernelcache
from kernelcache._host.settings.config import as_variables
from kernelcache._host.settings.config import settings as in_force

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
KINDS = [slow("nginx"), pytest.param("minio", marks=needs("obstore")), slow("registry")]
LOGIN = base64.b64encode(f"{servers.USER}:{servers.PASSWORD}".encode()).decode()


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """`old` holds the kernels 1 and 2, and `new` the kernel 3."""
    fleet = Fleet(Project(tmp_path_factory.mktemp("bundles")))
    fleet.project.env["KERNELCACHE_TARGET"] = "sm_90a"
    for name, numbers in (("old", (1, 2)), ("new", (3,))):
        fleet.run(name, *numbers)
        fleet.cli(name, "bundle", f"{name}.bundle")
    return list(fleet.project.root.glob("*.bundle"))


@pytest.fixture
def fleet(project, bundles):
    for path in bundles:
        shutil.copy(path, project.root)
    return Fleet(project, {"KERNELCACHE_REMOTE_TIMEOUT": "10", "KERNELCACHE_TARGET": "sm_90a"})


def url_on(fleet, server, way="dav"):
    """Also gives the fleet what it needs to reach that server."""
    if isinstance(server, servers.Registry):
        return server.url()
    variables = server.variables(way) if isinstance(server, servers.Nginx) else server.variables()
    url = variables.pop("KERNELCACHE_REMOTE")
    fleet.project.env |= variables
    return f"{url}/kernels.bundle"


def served(fleet, name="old", way="dav"):
    """nginx, and the URL at which it has that bundle."""
    server = servers.shared("nginx")
    (server.folder / server.path).mkdir()
    shutil.copy(
        fleet.project.root / f"{name}.bundle", server.folder / server.path / "kernels.bundle"
    )
    return server, url_on(fleet, server, way)


def copies(fleet, host):
    return [path for path in fleet.folder(host).glob("bundles-v1/*") if path.suffix != ".json"]


def everything_of(fleet, *runs):
    stored = [p.read_bytes() for p in fleet.project.base.glob("host-*/**/*") if p.is_file()]
    return b"".join(stored) + "".join(run.stdout + run.stderr for run in runs).encode()


def failure(fleet, *args, **settings):
    run = fleet.cli("admin", *args, check=False, **settings)
    assert run.status == 1 and "Traceback" not in run.stderr, run.stderr
    return run.stderr


def answering(*chunks, then=b""):
    """A server that sends these, and `then` again and again."""

    def serve(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\n" + b"".join(chunks))
        while then:
            connection.sendall(then)

    return servers.Listener(serve)


@pytest.mark.parametrize("kind", KINDS)
def test_a_published_bundle_serves_jobs_and_commands_and_outlives_its_server(fleet, tmp_path, kind):
    with servers.running(kind, tmp_path) as server:
        url = url_on(fleet, server)
        fleet.cli("ci", "publish", "old.bundle", url)
        first = fleet.run("a", 1, 2, read_only=url)
        assert (outcomes(first), first.warnings) == ({"disk_hit": 2}, [])
        (copy,) = copies(fleet, "a")
        inode = copy.stat().st_ino
        assert [row["tier"] for row in fleet.cli("a", "ls", url, "--json").json()] == [url] * 2
        assert copy.stat().st_ino == inode, "it was downloaded again"
        assert fleet.cli("b", "verify", url, "--json").json()["checked"] == 3
        assert fleet.cli("b", "import", url, "--json").json()["imported"] == 3
        assert "404" in failure(fleet, "ls", f"{url}x")

        fleet.cli("ci", "publish", "new.bundle", url)
        assert fleet.run("a", 3, read_only=url).compiles == 0
    down = fleet.run("a", 3, read_only=url)
    assert (down.compiles, len(down.warnings)) == (0, 1) and "host's copy" in down.warnings[0]
    cold = fleet.run("c", 3, 1, read_only=url)
    assert (cold.compiles, len(cold.warnings)) == (2, 1) and url in cold.warnings[0]


@pytest.mark.slow
@needs("obstore")
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_are_asked_through_their_own_variables(fleet, scheme):
    """No real server: a stand-in answers every request with the bundle."""
    whole = (fleet.project.root / "old.bundle").read_bytes()
    headers = b'ETag: "1"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
    with answering(headers, b"Content-Length: %d\r\n\r\n" % len(whole), whole) as listener:
        variables = servers.cloud_variables(scheme, listener.port)
        run = fleet.run("a", 1, read_only=f"{scheme}://kernels/team/k.bundle", **variables)
    assert (run.compiles, run.warnings) == (0, [])


def test_the_ranks_of_a_host_download_it_once_and_a_later_job_only_asks(fleet):
    server, url = served(fleet)
    ranks = [fleet.start("a", 1, 2, read_only=url) for _ in range(4)]
    assert [checked(rank, 1, 2).compiles for rank in ranks] == [0] * 4
    assert [status for _, _, status, *_ in server.requests()].count("200") == 1
    before = len(server.requests())
    fleet.run("a", 1, read_only=url)
    assert [status for _, _, status, *_ in server.requests()[before:]] == ["304"]


@pytest.mark.parametrize("how", ["run", slow("decorator")])
def test_the_download_runs_while_the_job_imports_and_loads_nothing_into_it(fleet, how):
    server, url = served(fleet)
    fleet.project.write(
        "imports.py",
        """
        import glob, os, sys, time
        if sys.argv[1] == "decorator":
            import kernels
        while not glob.glob(os.environ["KERNELCACHE_DIR"] + "/bundles-v1/*.json"):
            time.sleep(0.01)
        import kernels
        kernels.main([1])
        assert not {"ssl", "http.client", "rich"} & set(sys.modules)
        """,
    )
    under = ["-m", "kernelcache", "run", "--", sys.executable] * (how == "run")
    job = fleet.project.start(*under, "imports.py", how, env=fleet.variables("a", read_only=url))
    assert checked(job, 1).compiles == 0
    assert len(server.requests()) == 1


def test_a_terminal_gets_a_progress_bar(fleet):
    _, url = served(fleet)
    fleet.project.env["KERNELCACHE_READ_ONLY"] = url
    said = in_terminal(
        fleet.project, "run", "--", sys.executable, f"{fleet.project.root}/main.py", "1"
    )
    assert f"Downloading {url}" in said and "100%" in said and "disk_hit" in said


@pytest.mark.parametrize(
    "fault",
    ["cut", "endless", "too large", *map(slow, ["cut with no length", "a web page", "silent"])],
)
def test_a_bad_download_costs_compiles_and_one_warning(fleet, fault):
    whole = (fleet.project.root / "old.bundle").read_bytes()
    listener, said, settings = {
        "cut": lambda: (
            answering(b"Content-Length: %d\r\n\r\n" % len(whole), whole[:-9]),
            "cut",
            {},
        ),
        "cut with no length": lambda: (answering(b"\r\n", whole[:-9]), "cut short", {}),
        "a web page": lambda: (answering(b"\r\n", then=b"<p>Log in</p>"), "not a bundle", {}),
        "endless": lambda: (answering(b"\r\n", whole, then=bytes(9999)), "past its end", {}),
        "too large": lambda: (
            answering(b"\r\n", whole[:29], (11 << 30).to_bytes(8, "big"), then=bytes(9999)),
            "KERNELCACHE_MAX_SIZE",
            {},
        ),
        "silent": lambda: (
            servers.Listener(lambda c: [c.recv(65536), c.recv(1)]),
            "no answer",
            {"remote_timeout": "0.05"},
        ),
    }[fault]()
    with listener:
        run = fleet.run("a", 1, 2, read_only=f"http://127.0.0.1:{listener.port}/k", **settings)
    assert (run.compiles, len(run.warnings)) == (2, 1) and said in run.warnings[0]
    assert copies(fleet, "a") == []


@pytest.mark.slow
def test_a_copy_outlives_a_bad_update_but_not_its_withdrawal(fleet):
    server, url = served(fleet)
    fleet.run("a", 1, read_only=url)
    file = server.folder / server.path / "kernels.bundle"
    os.truncate(file, 500)
    assert "cut short" in fleet.run("a", 1, read_only=url).warnings[0]
    assert "cut short" in failure(fleet, "verify", url, dir=fleet.folder("a"))
    assert fleet.entries("a") == []
    file.unlink()
    run = fleet.run("a", 1, read_only=url)
    assert run.compiles == 1 and "404" in run.warnings[0]


@pytest.mark.slow
def test_a_damaged_copy_is_downloaded_again_and_clear_removes_it(fleet):
    _, url = served(fleet)
    fleet.run("a", 1, read_only=url)
    (copy,) = copies(fleet, "a")
    copy.write_bytes(copy.read_bytes().replace(b"kernel 1", b"x" * 8).replace(b"l 2", b"l 7"))
    assert [fleet.run("a", n, read_only=url).compiles for n in (1, 2)] == [1, 0]
    fleet.cli("a", "clear")
    assert list(fleet.folder("a").glob("bundles-v1/*")) == []


@pytest.mark.slow
def test_a_host_with_no_writable_folder_downloads_to_the_temporary_one(fleet):
    _, url = served(fleet)
    fleet.folder("a").write_text("a file in the folder's place")
    assert fleet.run("a", 1, read_only=url, TMPDIR=fleet.project.base).compiles == 0


def test_the_token_goes_to_its_server_only_and_is_written_nowhere(fleet):
    server, url = served(fleet, way="private")
    token = {"http_token": f" Bearer {servers.TOKEN}\r\n"}
    assert "401 Unauthorized; set KERNELCACHE_HTTP_TOKEN" in failure(fleet, "ls", url)
    go = f"https://127.0.0.1:{server.port}/go?to="
    elsewhere = f"{server.url(plain=True)}/kernels.bundle"
    runs = [fleet.run(n, 1, 4, read_only=go + to, **token) for n, to in enumerate((url, elsewhere))]
    assert [(run.compiles, run.warnings) for run in runs] == [(1, [])] * 2
    sent = [(int(port), said) for _, _, status, port, said in server.requests() if status == "200"]
    assert sent == [(server.port, f"Bearer {servers.TOKEN}"), (server.plain_port, "-")]

    signed = f"{url.replace('//', f'//user:{servers.PASSWORD}@')}?signature=s3cret"
    runs.append(fleet.run("wrong", 1, read_only=signed, **token))
    runs.append(fleet.cli(0, "doctor", check=False, adapters="none", read_only=signed, **token))
    runs.append(fleet.run("typo", 1, read_only=f'"{signed}"', http_token=f'"{servers.TOKEN}"'))
    assert "401" in runs[2].warnings[0] and f"{url}: 401" in runs[3].stdout
    left = everything_of(fleet, *runs)
    assert not [word for word in (servers.TOKEN, "pa55word", "s3cret") if word.encode() in left]


def test_a_certificate_that_is_not_trusted_is_refused(fleet):
    _, url = served(fleet)
    assert "certificate verify failed" in failure(fleet, "ls", url, SSL_CERT_FILE=None)


@needs("cryptography")
def test_plain_http_needs_trusted_keys_and_then_signatures(fleet):
    """The other host is only a name: its requests go to a proxy, which is our nginx."""
    server, _ = served(fleet)
    far = f"http://kernels.invalid/dav/{server.path}/kernels.bundle"
    proxy = f"http://127.0.0.1:{server.plain_port}"
    fleet.project.env |= {"http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
    for layer in (far, f"https://127.0.0.1:{server.port}/go?to={far}"):
        assert "set KERNELCACHE_TRUSTED_KEYS" in failure(fleet, "ls", layer)
    remote = fleet.run("remote", 1, remote=far.rpartition("/")[0])
    assert "set KERNELCACHE_TRUSTED_KEYS" in remote.warnings[0] and server.requests() == []

    fleet.cli("ci", "keygen", "ci.key")
    keys = {"trusted_keys": "ci.key.pub", "http_token": servers.TOKEN}
    unsigned = fleet.run("a", 1, read_only=far, **keys)
    assert unsigned.compiles == 1 and "is not signed" in unsigned.warnings[0]
    fleet.run("ci", 2, 3, signing_key="ci.key")
    fleet.cli("ci", "bundle", server.folder / server.path / "kernels.bundle")
    assert fleet.run("a", 2, read_only=far, **keys).compiles == 0
    assert {said for *_, said in server.requests()} == {"-"}
    assert fleet.run("a", 3, read_only=far).compiles == 1, (
        "the copy is no more trusted than its way"
    )


@pytest.mark.slow
def test_publishing_makes_folders_and_refuses_damage(fleet):
    server = servers.shared("nginx")
    url = url_on(fleet, server, "strict").replace("kernels.", "a/b/kernels.")
    fleet.cli("ci", "publish", "old.bundle", url)
    old = fleet.project.root / "old.bundle"
    sound, published = old.read_bytes(), server.folder / server.path / "a/b/kernels.bundle"
    old.write_bytes(sound.replace(b"kernel 1", b"kernel 7"))
    assert "checksum is wrong" in failure(fleet, "publish", "old.bundle", url)
    assert "405" in failure(fleet, "publish", "new.bundle", url.replace("/strict", ""))
    assert published.read_bytes() == sound


def test_skopeo_takes_it_for_an_ordinary_image(fleet, tmp_path):
    registry = servers.shared("registry")
    digest = fleet.cli("ci", "publish", "old.bundle", registry.url(), "--json").json()["digest"]
    seen = json.loads(registry.skopeo("inspect", "--tls-verify=false", registry.url()))
    assert (seen["Digest"], seen["Os"], len(seen["Layers"])) == (digest, "linux", 1)
    assert seen["Architecture"] == {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    registry.skopeo("copy", "--src-tls-verify=false", registry.url(), f"dir:{tmp_path}/image")
    manifest = json.loads((tmp_path / "image/manifest.json").read_text())
    assert manifest["annotations"]["kernelcache.target"] == "sm_90a"
    with tarfile.open(tmp_path / "image" / seen["Layers"][0].partition(":")[2]) as layer:
        assert [(m.name, m.mode) for m in layer] == [("kernels.bundle", 0o644)]
        assert (
            layer.extractfile("kernels.bundle").read()
            == (tmp_path / "project/old.bundle").read_bytes()
        )

    shutil.copyfile(fleet.project.root / "old.bundle", fleet.project.root / "renamed")
    again = fleet.cli("other", "publish", "renamed", registry.url(f"@{digest}"), "--json")
    assert again.json()["digest"] == digest
    assert digest in failure(fleet, "publish", "old.bundle", registry.url(f"@sha256:{'0' * 64}"))

    # A mirror gzips the layer, and may turn the manifest into Docker's own.
    mirror = registry.url("-mirror:v1")
    options = ["--dest-compress", "--format=v2s2"]
    registry.skopeo("copy", *options, f"dir:{tmp_path}/image", f"dir:{tmp_path}/gzipped")
    options = ["--dest-tls-verify=false", "--preserve-digests"]
    registry.skopeo("copy", *options, f"dir:{tmp_path}/gzipped", mirror)
    assert "gzip" in registry.skopeo("inspect", "--raw", "--tls-verify=false", mirror)
    assert fleet.run("a", 1, read_only=mirror).compiles == 0

    pinned = registry.url(f":any@{digest}")
    assert fleet.run("a", 1, read_only=pinned).compiles == 0
    with registry.frozen():  # a digest cannot change, so nobody is asked
        assert fleet.run("a", 2, read_only=pinned).warnings == []


@pytest.mark.slow
def test_a_layer_that_differs_from_its_digest_is_refused(fleet, tmp_path):
    with servers.running("registry", tmp_path) as registry:
        fleet.cli("ci", "publish", "old.bundle", registry.url())
        blob = max(tmp_path.glob("data/**/data"), key=lambda path: path.stat().st_size)
        assert hashlib.sha256(blob.read_bytes()).hexdigest() == blob.parent.name
        blob.write_bytes(blob.read_bytes().replace(b"kernel 1", b"kernel 7"))
        assert "does not have the digest" in failure(fleet, "import", registry.url())


def test_a_registrys_password_comes_from_dockers_config_file(fleet, tmp_path):
    project = fleet.project
    project.env |= {"DOCKER_CONFIG": project.root, "PATH": f"{project.root}:{os.defpath}"}
    answer = json.dumps({"Username": servers.USER, "Secret": servers.PASSWORD})
    with servers.running("registry with a password", tmp_path) as registry:
        url, host = registry.url(), f"127.0.0.1:{registry.port}"
        assert f"docker login {host}" in failure(fleet, "publish", "old.bundle", url)
        login = ["-u", servers.USER, "-p", servers.PASSWORD, "--tls-verify=false", host]
        registry.skopeo("login", f"--authfile={project.root}/config.json", *login)
        runs = [fleet.cli("ci", "publish", "old.bundle", url)]
        helper = f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{answer}'"
        project.write("docker-credential-vault", helper).chmod(0o755)
        for name, config in {
            "url": {"auths": {f"https://{host}/v2/": {"auth": LOGIN}}, "credsStore": "absent"},
            "pod": {"auths": {host: {"username": servers.USER, "password": servers.PASSWORD}}},
            "helper": {"auths": {host: {}}, "credHelpers": {host: "vault"}},
        }.items():
            project.write("config.json", "\ufeff" + json.dumps(config))
            runs.append(fleet.run(name, 1, read_only=url))
            assert (runs[-1].compiles, runs[-1].warnings) == (0, [])
        project.write("config.json", json.dumps({"auths": {"other.invalid": {"auth": LOGIN}}}))
        assert "401" in failure(fleet, "ls", url)
        project.write("config.json", f'{{"auths": {{"{host}": {{"auth": "{LOGIN}"}},}}}}')
        said = failure(fleet, "ls", url)
        assert "config.json is not JSON" in said and LOGIN not in said
    assert b"pa55word" not in everything_of(fleet, *runs)


@needs("cryptography")
@pytest.mark.slow
def test_a_registry_with_tls_and_a_token_server(fleet, tmp_path):
    fleet.project.env |= {"DOCKER_CONFIG": fleet.project.root, "SSL_CERT_FILE": tmp_path / "cert"}
    with servers.running("registry with tokens", tmp_path) as registry:
        assert "401" in failure(fleet, "publish", "old.bundle", registry.url())
        for name, login in {
            "old": {"auth": LOGIN},
            "new": {"identitytoken": servers.TOKEN},
        }.items():
            auths = {f"127.0.0.1:{registry.port}": login}
            config = fleet.project.write("config.json", json.dumps({"auths": auths}))
            fleet.cli("ci", "publish", f"{name}.bundle", registry.url(f":{name}"))
        config.unlink()
        both = f"{registry.url(':old')}:{registry.url(':new')}"
        assert fleet.run("anyone", 1, 3, read_only=both).compiles == 0
        assert "certificate" in failure(fleet, "ls", registry.url(":old"), SSL_CERT_FILE=None)


def test_a_folder_of_bundles_is_a_layer_and_bundles_merge(fleet):
    volume, root = fleet.project.base / "volume", fleet.project.root
    (volume / "..data").mkdir(parents=True)
    (volume / "README").write_text("no bundle")
    empty = fleet.run("empty", 1, read_only=volume)
    assert len(empty.warnings) == 1 and "holds no bundle" in empty.warnings[0]
    assert "holds no bundle" in failure(fleet, "bundle", "none.bundle", read_only=volume)
    shutil.copy(root / "old.bundle", volume / "with no suffix")
    (volume / "new.bundle").symlink_to(shutil.copy(root / "new.bundle", volume / "..data"))
    run = fleet.run("a", 1, 2, 3, read_only=volume)
    assert (run.compiles, run.warnings) == (0, [])
    assert len(fleet.cli("a", "ls", f"{volume}/", "--json").json()) == 3

    _, url = served(fleet, "new")
    fleet.cli("b", "bundle", "old.bundle", read_only=f"old.bundle:{url}")
    assert fleet.run("c", 1, 2, 3, read_only="old.bundle").compiles == 0
    remote = servers.shared("mount").variables()
    assert fleet.cli("d", "push", "--json", read_only=volume, **remote).json()["pushed"] == 4
    assert outcomes(fleet.run("e", 1, 3, **remote)) == {"remote_hit": 2}


WEB, IMAGE = "https://host:8443/a.bundle", f"oci://localhost:5000/a/b:v1@sha256:{'0' * 64}"


@pytest.mark.parametrize(
    ("typed", "layers"),
    [
        (f"/a:{WEB}:/b:{IMAGE}:s3://bucket/key", ["/a", WEB, "/b", IMAGE, "s3://bucket/key"]),
        (f" {WEB}, {IMAGE};\n/b\r\n", [WEB, IMAGE, "/b"]),
        (f"/a b {WEB}:", ["/a b", WEB]),
        (f":/a,{IMAGE}", ["/a", IMAGE]),
        ("HTTPS://u:p@[::1]:1/A?to=https://b/c,d", ["https://u:p@[::1]:1/A?to=https://b/c,d"]),
        ("file:///a%20b:gs://bucket/12:30.bundle", ["/a b", "gs://bucket/12:30.bundle"]),
    ],
)
def test_urls_and_paths_mix_as_people_type_them(monkeypatch, typed, layers):
    monkeypatch.setenv("KERNELCACHE_READ_ONLY", typed)
    assert list(in_force().read_only) == layers
    monkeypatch.setenv("KERNELCACHE_READ_ONLY", as_variables()["KERNELCACHE_READ_ONLY"])
    assert list(in_force().read_only) == layers, "a worker must get the same"


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("https:/u:pa55word@host/a", "two slashes"),
        ("https://u:pa55word/x@host/a", "percent-encode"),
        ("'https://host/a?key=pa55word'", "quotes"),
        ("https://host/a # ours", "comments"),
        ("https://host/$VERSION/a", r"expanded its \$"),
        ("https://host/folder/", "URL of a file"),
        ("docker://host/a:v1", "oci://"),
        ("oci://host/Team/a:v1", "lower case"),
        ("oci://u:pa55word@host/a", "docker login"),
        ("s3://id:pa55word@bucket/a", "cloud's variables"),
    ],
)
def test_a_bad_url_gets_its_reason_and_shows_no_password(typed, said):
    with pytest.raises(ValueError, match=said) as raised:
        kernelcache.configure(read_only=typed)
    assert "pa55word" not in str(raised.value)
