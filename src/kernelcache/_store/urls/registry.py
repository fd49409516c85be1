"""A bundle in a container registry, by the OCI distribution specification."""

from __future__ import annotations

import hashlib
import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode, urljoin

from kernelcache._host.settings.urls import Image
from kernelcache._model.blob import Blob, Data
from kernelcache._store.network import http
from kernelcache._store.network.failures import Denied, Unavailable
from kernelcache._store.network.watch import watched
from kernelcache._store.urls import image, logins
from kernelcache._store.urls.source import Download, Label

_MANIFESTS = {
    "Accept": f"{image.MANIFEST}, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
}
_DIGEST = re.compile("sha256:[0-9a-f]{64}")
_NOT_AN_IMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Registry:
    """`max_size` bounds the layers that it reads in search of the bundle."""

    def __init__(self, url: str, max_size: int) -> None:
        self._image, self._max_size = Image.parse(url), max_size
        self._host, name = logins.host_of(self._image.registry), self._image.repository
        self._name = f"library/{name}" if self._host == logins.HUB and "/" not in name else name
        self._actions = "pull"
        self._use("https")

    def _use(self, scheme: str) -> None:
        self._root = f"{scheme}://{self._host}/v2/{self._name}/"
        self._client = http.Client(self._root, checks_signatures=False)

    def _request(
        self,
        method: str,
        place: str,
        headers: Mapping[str, str] | None = None,
        body: Data | None = None,
        *,
        stream: bool = False,
    ) -> http.Response:
        """Logs in when it is asked to, which is also when a token has expired."""

        def send() -> http.Response:
            url = urljoin(self._root, place)
            return self._client.request(method, url, headers, body, stream=stream)

        try:
            response = send()
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLCertVerificationError) or not self._is_on_this_host():
                raise
            self._use("http")
            response = send()
        is_ours = http.Server.of(response.url) == self._client.origin
        if response.status == 401 and is_ours:
            self._log_in(response.headers.get("WWW-Authenticate", ""))
            response = send()
        return response

    def _is_on_this_host(self) -> bool:
        return self._client.origin.is_loopback

    def _checked(self, response: http.Response) -> http.Response:
        return response.checked(f"`docker login {self._image.registry}` gives a login")

    def _log_in(self, challenge: str) -> None:
        login = logins.find(self._host)
        if challenge.lower().startswith("bearer"):
            said = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', challenge)
            token = self._token({name.lower(): a or b for name, a, b in said}, login)
            self._client.authorization = f"Bearer {token}"
        elif login:
            self._client.authorization = http.basic(*login)

    def _token(self, challenge: dict[str, str], login: logins.Login | None) -> str:
        realm = challenge.get("realm", "")
        if not (realm.startswith("https://") or self._is_on_this_host()):
            raise Denied("it asks for a login at a server that is not https://")
        client = http.Client(realm, checks_signatures=False)
        asked = {"scope": f"repository:{self._name}:{self._actions}"}
        asked |= {"service": challenge["service"]} if "service" in challenge else {}
        if login and login.user == logins.TOKEN:
            asked |= {"grant_type": "refresh_token", "refresh_token": login.secret}
            form = urlencode(asked | {"client_id": "kernelcache"}).encode()
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            response = client.request("POST", realm, headers, form, redirects=False)
        else:
            client.authorization = http.basic(*login) if login else None
            response = client.request("GET", _with_query(realm, asked))
        try:
            answer = json.loads(self._checked(response).body)
            token = answer.get("token") or answer["access_token"]
            if re.fullmatch("[!-~]+", token):
                return str(token)
        except _NOT_AN_IMAGE:
            pass
        raise Unavailable("its login server gave no token")

    def fetch(self, known: str) -> Download | None:
        """The version is the manifest's digest."""
        reference = self._image.reference
        if known == reference:
            return None
        if known:  # Docker Hub counts each GET of a manifest against a quota, but no HEAD
            head = self._request("HEAD", f"manifests/{reference}", _MANIFESTS)
            if head.status == 200 and head.headers["Docker-Content-Digest"] == known:
                return None
        try:
            version, manifest = self._manifest(reference)
            if "manifests" in manifest:
                _, manifest = self._manifest(_for_this_machine(manifest["manifests"]))
            layers = [(_digest(x), int(x["size"]), str(x["mediaType"])) for x in manifest["layers"]]
        except ssl.SSLError:  # a bad certificate is a ValueError too
            raise
        except _NOT_AN_IMAGE:
            raise Unavailable("its manifest is not that of an image") from None
        return None if version == known else Download(version, self._bundle(layers))

    def _manifest(self, reference: str) -> tuple[str, Any]:
        body = self._checked(self._request("GET", f"manifests/{reference}", _MANIFESTS)).body
        digest = image.digest_of(body)
        if _DIGEST.fullmatch(reference) and digest != reference:
            raise Unavailable("its manifest does not have the digest that names it")
        return digest, json.loads(body)

    def _bundle(self, layers: list[tuple[str, int, str]]) -> Iterator[bytes]:
        """From the topmost layer that has one."""
        room = self._max_size
        for digest, size, media_type in reversed(layers):
            if (room := room - size) < 0:
                raise Unavailable(
                    f"its layers are larger than the limit of {self._max_size:,} bytes"
                )
            chunk = b""
            for chunk in image.bundle_in(self._blob(digest, size), media_type):
                yield chunk
            if chunk:
                return
        raise Unavailable("the image holds no bundle")

    def _blob(self, digest: str, size: int) -> Iterator[bytes]:
        response = self._checked(self._request("GET", f"blobs/{digest}", stream=True))
        state = hashlib.sha256()
        for chunk in watched(response.chunks()):
            if (size := size - len(chunk)) < 0:
                raise Unavailable("its layer is longer than its manifest says")
            state.update(chunk)
            yield chunk
        if f"sha256:{state.hexdigest()}" != digest:
            raise Unavailable("its layer does not have the digest that names it")

    def publish(self, bundle: Blob, label: Label) -> str:
        self._actions, reference = "pull,push", self._image.reference
        manifest, blobs = image.build(bundle, label)
        digest = image.digest_of(manifest)
        if self._image.is_by_digest and reference != digest:
            raise Denied(f"this bundle's digest is {digest}; name that, or a tag")
        for name, data in blobs.items():
            if self._request("HEAD", f"blobs/{name}").status != 200:
                started = self._checked(self._request("POST", "blobs/uploads/", body=b""))
                place = urljoin(started.url, started.headers.get("Location", ""))
                headers = {"Content-Type": "application/octet-stream"}
                place = _with_query(place, {"digest": name})
                self._checked(self._request("PUT", place, headers, data))
        headers = {"Content-Type": image.MANIFEST}
        self._checked(self._request("PUT", f"manifests/{reference}", headers, manifest))
        return digest


def _with_query(url: str, more: Mapping[str, str]) -> str:
    return f"{url}{'&' if '?' in url else '?'}{urlencode(more)}"


def _digest(descriptor: Any) -> str:
    """It becomes part of a URL."""
    if not _DIGEST.fullmatch(descriptor["digest"]):
        raise ValueError("it is no SHA-256 digest")
    return str(descriptor["digest"])


def _for_this_machine(manifests: list[Any]) -> str:
    """Of an index. Docker lists attestations there too, under the architecture "unknown"."""
    machine = os.uname().machine
    ranks = {image.ARCHITECTURES.get(machine, machine): 0, "unknown": 2}
    return _digest(
        min(manifests, key=lambda one: ranks.get(one.get("platform", {}).get("architecture"), 1))
    )
