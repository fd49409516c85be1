"""S3, Google Cloud Storage and Azure, through obstore.

Once obstore has made a request, it hangs in a forked child. So no job may import this.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import obstore

from kernelcache._model.blob import Data
from kernelcache._store.network.watch import LAST_RESORT, watched

_CLOUDS = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
# An upload holds this many parts in memory. S3 takes 10,000 parts of 5 MiB or more.
_PART, _PARTS_AT_ONCE = 8 << 20, 2


def open_bucket(url: str) -> Any:
    """Makes no request."""
    # As variables, since `client_options` would cancel the user's own, such as a proxy.
    cloud = _CLOUDS[url.partition("://")[0]]
    os.environ.setdefault(f"{cloud}_TIMEOUT", f"{LAST_RESORT}s")
    # We delete one object at a time, and some stores lack the request that deletes many.
    os.environ.setdefault("AWS_DISABLE_BULK_DELETE", "true")
    endpoints = (v for k, v in os.environ.items() if re.match(rf"{cloud}_\w*ENDPOINT", k))
    # As in the clouds' own tools, naming such an endpoint is consent enough.
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        os.environ.setdefault(f"{cloud}_ALLOW_HTTP", "true")
    # Enough for a dropped connection or a "slow down", and within the first time limit.
    backoff: Any = {"init_backoff": timedelta(milliseconds=50), "base": 2}
    retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=5), "backoff": backoff}
    return obstore.store.from_url(url, retry_config=retries)


def chunks_of(response: Any) -> Iterator[bytes]:
    """Each as it arrives."""
    return map(bytes, response.stream(min_chunk_size=1))


def put(bucket: Any, path: str, data: Data) -> None:
    if isinstance(data, bytes) or len(data) <= _PART:
        obstore.put(bucket, path, data[:], use_multipart=False)
    else:
        chunks = watched(data.chunks())
        obstore.put(bucket, path, chunks, chunk_size=_PART, max_concurrency=_PARTS_AT_ONCE)
