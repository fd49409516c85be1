"""MinIO, Valkey, nginx and a registry on loopback, and a relay that counts and delays."""

import atexit
import base64
import contextlib
import json
import math
import os
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
from pathlib import Path
from urllib.parse import unquote

import pytest
from harness import wait_until

USER, PASSWORD = "tester", "dummy-pa55word"
TOKEN = "dummy-t0ken"
_DEBIAN = f"{sys.prefix}/debian/usr"
_OURS = [f"{sys.prefix}/servers/bin", f"{_DEBIAN}/bin", f"{_DEBIAN}/sbin"]
_PLACES = os.pathsep.join([*_OURS, os.environ.get("PATH", "")])
# All that Debian's programs get of an environment.
_BARE = {"PATH": os.defpath, "LD_LIBRARY_PATH": f"{_DEBIAN}/lib/{os.uname().machine}-linux-gnu"}
_CLOUD = re.compile(r"AWS_|GOOGLE_|AZURE_|SERVICE_ACCOUNT|(?i:(https?|all)_proxy)")


def without_clouds(environment):
    """No test may find the machine's own credentials, endpoints or proxies."""
    kept = {name: value for name, value in environment.items() if not _CLOUD.match(name)}
    return kept | {"DOCKER_CONFIG": "/no/such/folder"}


def program(*names):
    path = next(filter(None, (shutil.which(name, path=_PLACES) for name in names)), None)
    if path is None:
        missing = f"needs {names[0]}, which tests/install installs where it can"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def s3_variables(port, path):
    return {
        "KERNELCACHE_REMOTE": f"s3://kernels/{path}",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
    }


def cloud_variables(scheme, port):
    """For gs:// or az://, with dummy credentials."""
    endpoint = f"http://127.0.0.1:{port}"
    account = {"gcs_base_url": endpoint, "disable_oauth": True}
    account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    return {
        "gs": {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_ALLOW_HTTP": "true"},
        "az": {
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "AZURE_STORAGE_ACCOUNT_NAME": "tester",
            "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk=",
        },
    }[scheme]


class Server:
    """`fresh` moves to an empty part of it, so that one server can serve many tests."""

    def __init__(self, folder):
        self.folder, self.port, self.process = Path(folder), free_port(), None
        self.fresh()

    def fresh(self):
        self.path = uuid.uuid4().hex

    def _launch(self, command, env=None):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd=self.folder
            )

        def is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(Exception):
                return self._answers()

        wait_until(is_up)

    def _make_certificate(self):
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
        request += " -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        command = [program("openssl"), *request.split()]
        if not (self.folder / "cert").exists():
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def _answers(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Minio(Server):
    def start(self):
        (self.folder / "data/kernels").mkdir(parents=True, exist_ok=True)
        env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(self.folder)}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "1"}
        env |= {"PATH": os.defpath}
        address = f"127.0.0.1:{self.port}"
        self._launch([program("minio"), "server", "data", "--quiet", "--address", address], env)

    def _answers(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{self.port}/minio/health/cluster", timeout=5).close()
        return True

    def variables(self, port=None, password=PASSWORD):
        return s3_variables(port or self.port, self.path) | {"AWS_SECRET_ACCESS_KEY": password}

    def _ask(self, method, *args):
        """In a process of its own: obstore would break the tests that fork this one."""
        script = (
            "import sys, obstore\n"
            "store = obstore.store.from_url(sys.argv[1], client_options={'allow_http': True})\n"
            "paths = [o['path'] for page in obstore.list(store, sys.argv[3]) for o in page]\n"
            "for path in paths if sys.argv[2] == 'damage' else ():\n"
            "    data = bytearray(obstore.get(store, path).bytes())\n"
            "    data[len(data) // 2] ^= 1\n"
            "    obstore.put(store, path, bytes(data))\n"
            "print(len(paths))"
        )
        variables = self.variables()
        command = [sys.executable, "-c", script, variables["KERNELCACHE_REMOTE"], method, *args]
        return int(subprocess.check_output(command, env=variables))

    def count(self, what):
        return self._ask("count", f"{what}-v1")

    def damage(self):
        self._ask("damage", "entries-v1")


class Valkey(Server):
    def start(self, *more):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--requirepass", PASSWORD]
        options += ["--save", "", "--appendonly", "yes", *more]
        self._launch([program("valkey-server", "redis-server"), *options])

    @property
    def client(self):
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        return redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=Retry(NoBackoff(), 0))

    def _answers(self):
        return self.client.exists("anything") == 0

    def variables(self, port=None, password=PASSWORD, user=""):
        place = f"127.0.0.1:{port or self.port}/0?prefix={self.path}"
        return {"KERNELCACHE_REMOTE": f"redis://{user}:{password}@{place}"}

    def keys(self, what):
        return self.client.keys(f"{self.path}:{what}-v1:*")

    def count(self, what):
        return len(self.keys(what))

    def damage(self):
        client = self.client
        for key in self.keys("entries"):
            data = bytearray(client.get(key))
            data[len(data) // 2] ^= 1
            client.set(key, bytes(data))


class ValkeyOverTls(Valkey):
    def start(self):
        self._make_certificate()
        self.tls_port = free_port()
        options = f"--tls-port {self.tls_port} --tls-cert-file cert --tls-key-file key"
        super().start(*options.split(), "--tls-auth-clients", "no")

    def variables(self):
        place = f"127.0.0.1:{self.tls_port}?ssl_ca_certs={self.folder}/cert"
        return {"KERNELCACHE_REMOTE": f"rediss://:{PASSWORD}@{place}"}


class Mount(Server):
    def start(self):
        pass

    def variables(self):
        return {"KERNELCACHE_REMOTE": f"file://{self.folder}/{self.path}"}

    def files(self, what):
        return [p for p in (self.folder / self.path).glob(f"{what}-v1/**/[0-9a-f]*") if p.is_file()]

    def count(self, what):
        return len(self.files(what))

    def damage(self):
        for path in self.files("entries"):
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data)


class Nginx(Mount):
    """It serves one folder in several ways, over TLS at `port` and without at `plain_port`."""

    DAV = "dav_methods PUT DELETE MKCOL MOVE; dav_ext_methods PROPFIND;"
    WAYS = (
        ("dav", f"{DAV} create_full_put_path on;"),
        ("strict", DAV),
        ("bare", "dav_methods PUT DELETE; create_full_put_path on;"),
        ("undeleting", "dav_methods PUT; create_full_put_path on;"),
        ("modest", f"{DAV} create_full_put_path on; client_max_body_size 1m;"),
        ("private", f'{DAV} if ($http_authorization != "Bearer {TOKEN}") {{ return 401; }}'),
    )

    def start(self):
        self._make_certificate()
        self.plain_port = getattr(self, "plain_port", None) or free_port()
        nginx = program("nginx")
        module = Path(nginx).parents[1] / "lib/nginx/modules/ngx_http_dav_ext_module.so"
        ways = (f"location /{way}/ {{ alias {self.folder}/; {how} }}" for way, how in self.WAYS)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(f"""
            load_module {module}; daemon off; master_process off; pid pid;
            events {{ worker_connections 1024; }}
            http {{
                log_format ours '$request_method $uri $status $server_port $http_authorization';
                access_log requests ours;
                {" ".join(f"{kind}_temp_path temporary;" for kind in kinds)}
                client_max_body_size 0;
                server {{
                    listen 127.0.0.1:{self.port} ssl; listen 127.0.0.1:{self.plain_port};
                    ssl_certificate cert; ssl_certificate_key key;
                    root {self.folder};
                    location = /go {{ return 302 $arg_to; }}
                    {" ".join(ways)}
                }}
            }}""")
        self._launch([nginx, "-p", self.folder, "-c", "nginx.conf", "-e", "log"], _BARE)

    def url(self, way="dav", *, plain=False, port=None):
        port = port or (self.plain_port if plain else self.port)
        return f"http{'' if plain else 's'}://127.0.0.1:{port}/{way}/{self.path}"

    def variables(self, way="dav"):
        return {"KERNELCACHE_REMOTE": self.url(way), "SSL_CERT_FILE": f"{self.folder}/cert"}

    def requests(self):
        """Of this part: the method, path, status, port and authorization of each."""
        lines = (self.folder / "requests").read_text().splitlines()
        return [line.split(" ", 4) for line in lines if self.path in line]


class Registry(Server):
    def start(self, **more):
        http = {"addr": f"127.0.0.1:{self.port}", "secret": "dummy", **more.pop("http", {})}
        storage = {"filesystem": {"rootdirectory": f"{self.folder}/data"}}
        config = {"version": "0.1", "http": http, "storage": storage, **more}
        (self.folder / "config.yml").write_text(json.dumps(config))
        self._launch([program("docker-registry"), "serve", "config.yml"], _BARE)

    def url(self, ending=":v1"):
        return f"oci://127.0.0.1:{self.port}/team/{self.path}{ending}"

    def skopeo(self, *args):
        """An independent client. It gets no login, policy or mirror of this machine."""
        (self.folder / "registries.conf").touch()
        own = {"HOME": self.folder, "CONTAINERS_REGISTRIES_CONF": self.folder / "registries.conf"}
        own |= {"REGISTRY_AUTH_FILE": self.folder / "auth.json"}
        words = [str(word).replace("oci://", "docker://") for word in args]
        command = [program("skopeo"), "--insecure-policy", *words]
        return subprocess.check_output(command, env=_BARE | own, text=True)


class RegistryWithPassword(Registry):
    def start(self):
        (self.folder / "users").write_text(
            f"{USER}:$2b$04$abcdefghijklmnopqrstuusWtCAKWVlgMpfrN4MDwnaVw5MPwlIHC\n"
        )  # bcrypt of PASSWORD
        super().start(auth={"htpasswd": {"realm": "test", "path": f"{self.folder}/users"}})


class RegistryWithTokens(Registry):
    """As the public ones work: over TLS, with another server that turns a login into a token."""

    def start(self):
        self._make_certificate()
        self._issuer = Listener(self._issue)
        token = {"realm": f"http://127.0.0.1:{self._issuer.port}/token", "service": "test"}
        token |= {"issuer": "test", "rootcertbundle": f"{self.folder}/cert"}
        tls = {"certificate": f"{self.folder}/cert", "key": f"{self.folder}/key"}
        super().start(auth={"token": token}, http={"tls": tls})

    def _issue(self, connection):
        """Anyone may pull. Pushing needs the password, or TOKEN as a refresh token."""
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec, utils

        def encoded(data):
            data = data if type(data) is bytes else json.dumps(data).encode()
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        request = b""
        while b"scope=" not in request or b"\r\n\r\n" not in request:
            request += connection.recv(65536)
        name, actions = re.search(r"scope=repository:(\S+?):([a-z,]+)", unquote(request)).groups()
        proofs = (base64.b64encode(f"{USER}:{PASSWORD}".encode()), f"token={TOKEN}".encode())
        allowed = actions.split(",") if any(proof in request for proof in proofs) else ["pull"]
        access = [{"type": "repository", "name": name, "actions": allowed}]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 300, "access": access}
        certificate = "".join((self.folder / "cert").read_text().splitlines()[1:-1])
        signed = encoded({"typ": "JWT", "alg": "ES256", "x5c": [certificate]})
        signed += b"." + encoded(claims)
        key = serialization.load_pem_private_key((self.folder / "key").read_bytes(), None)
        pair = utils.decode_dss_signature(key.sign(signed, ec.ECDSA(hashes.SHA256())))
        token = signed + b"." + encoded(b"".join(n.to_bytes(32, "big") for n in pair))
        connection.sendall(b'HTTP/1.0 200 OK\r\n\r\n{"token": "%s"}' % token)


KINDS = {"minio": Minio, "valkey": Valkey, "mount": Mount, "nginx": Nginx}
_OTHERS = {
    "valkey over TLS": ValkeyOverTls,
    "registry": Registry,
    "registry with a password": RegistryWithPassword,
    "registry with tokens": RegistryWithTokens,
}


@contextlib.contextmanager
def running(kind, folder):
    server = (KINDS | _OTHERS)[kind](folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()


_shared = {}


def shared(kind):
    """An empty part of a server that runs until the tests end."""
    if kind not in _shared:
        stack = contextlib.ExitStack()
        atexit.register(stack.close)
        folder = tempfile.mkdtemp(prefix="kernelcache-server-")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        _shared[kind] = stack.enter_context(running(kind, folder))
    _shared[kind].fresh()
    return _shared[kind]


class Listener:
    """Gives each connection on a loopback port to `serve`, in a thread."""

    def __init__(self, serve):
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, args=(serve,), daemon=True).start()

    def _accept(self, serve):
        def quietly(connection):
            with connection, contextlib.suppress(OSError):
                serve(connection)

        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=quietly, args=self._socket.accept()[:1], daemon=True
                ).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Relay(Listener):
    """Passes bytes on to a server, `delay` seconds late, and keeps what clients sent.

    `rate` is in bytes a second, each way. It answers no request that `ignores` matches.
    """

    def __init__(self, port, delay=0.0, rate=math.inf, ignores=b"(?!)"):
        self._rate, self._ignores = rate, ignores
        self._target, self._delay = ("127.0.0.1", port), delay
        self.sent, self.received, self.clients = [], [], []
        super().__init__(self._relay)

    def lead_to(self, port):
        """For new connections."""
        self._target = ("127.0.0.1", port)

    def _relay(self, client):
        self.clients.append(client)
        with socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            late = queue.SimpleQueue()
            threading.Thread(target=self._forward, args=(late, server), daemon=True).start()
            threading.Thread(target=self._answer, args=(server, client), daemon=True).start()
            with contextlib.suppress(OSError):
                while data := client.recv(1 << 20):
                    self.sent.append(data)
                    if not re.search(self._ignores, data):
                        late.put((time.monotonic() + self._delay, data))
                    time.sleep(len(data) / self._rate)
            late.put((0, b""))
            server.shutdown(socket.SHUT_RDWR)

    def _forward(self, late, server):
        with contextlib.suppress(OSError):
            for due, data in iter(late.get, (0, b"")):
                time.sleep(max(due - time.monotonic(), 0))
                server.sendall(data)

    def _answer(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 20):
                self.received.append(len(data))
                client.sendall(data)
                time.sleep(len(data) / self._rate)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def requests(self):
        """Each S3 request or Redis command, as (verb, object)."""
        found = []
        for data in self.sent:
            found += re.findall(rb"([A-Z]{3,6}) (/\S*) HTTP/1\.1\r\n", data)
            found += re.findall(rb"\*\d+\r\n\$\d+\r\n([A-Z]+)\r\n\$\d+\r\n([^\r]*)", data)
        return [(verb.decode(), name.decode("latin-1")) for verb, name in found]
