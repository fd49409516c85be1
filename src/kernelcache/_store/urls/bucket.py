"""A bundle in S3, Google Cloud Storage or Azure."""

from __future__ import annotations

import obstore
from obstore.exceptions import NotModifiedError, PermissionDeniedError, UnauthenticatedError

from kernelcache._model.blob import Blob
from kernelcache._store.network import clouds
from kernelcache._store.network.failures import Denied, described
from kernelcache._store.urls.source import Download, Label


class Bucket:
    def __init__(self, url: str) -> None:
        scheme, _, name, self._path = url.split("/", 3)
        self._bucket = clouds.open_bucket(f"{scheme}//{name}")

    def fetch(self, known: str) -> Download | None:
        try:
            response = obstore.get(
                self._bucket, self._path, options={"if_none_match": known} if known else None
            )
        except NotModifiedError:
            return None
        except (FileNotFoundError, PermissionDeniedError, UnauthenticatedError) as error:
            raise Denied(described(error, "")) from None
        return Download(response.meta["e_tag"] or "", clouds.chunks_of(response))

    def publish(self, bundle: Blob, label: Label) -> None:
        clouds.put(self._bucket, self._path, bundle)
