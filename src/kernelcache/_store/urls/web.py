"""A bundle on an HTTP server."""

from __future__ import annotations

from kernelcache._model.blob import Blob
from kernelcache._store.network import http
from kernelcache._store.urls.source import Download, Label


class Web:
    def __init__(self, url: str, token: str | None, *, checks_signatures: bool) -> None:
        self._url = url
        self._client = http.Client(url, token, checks_signatures=checks_signatures)

    def fetch(self, known: str) -> Download | None:
        """The version is the condition to send next time, such as `If-None-Match: "abc"`."""
        name, _, value = known.partition(": ")
        headers = {"Cache-Control": "no-cache"} | ({name: value} if known else {})
        response = self._client.request("GET", self._url, headers, stream=True)
        if known and response.status == 304:
            return None
        said = response.checked(self._client.advice).headers
        version = ""
        if said["ETag"]:
            version = f"If-None-Match: {said['ETag']}"
        elif said["Last-Modified"] not in (None, said["Date"]):  # or it may change in this second
            version = f"If-Modified-Since: {said['Last-Modified']}"
        return Download(version, response.chunks())

    def publish(self, bundle: Blob, label: Label) -> None:
        http.put_file(self._client, self._url, bundle).checked(self._client.advice)
