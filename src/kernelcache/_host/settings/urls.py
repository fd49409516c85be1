"""Bundles that are named by URL, and lists that mix them with paths."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

SCHEMES = ("https", "http", "s3", "gs", "az", "oci")

_START = r"[A-Za-z]\w+://"
# A URL has colons of its own. So it ends only where another URL, or what is surely a path, begins.
_URL = re.compile(rf"{_START}.*?(?=[:,;\s]+(?:{_START}|(?<!:)/|/(?!/)|\.\.?/|~)|[:,;\s]*\Z)", re.S)
_PATH = re.compile(rf".+?(?=:(?!//)|[,;\s]+{_START}|\Z)", re.S)
# As the OCI distribution specification has them.
_WORD = r"[a-z0-9]+(?:(?:\.|_|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"oci://([^/@]+)/({_WORD}(?:/{_WORD})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


def shown(source: str) -> str:
    """A path, or a URL without the login and the query, which may hold credentials."""
    if "://" not in source or source.startswith("oci://"):
        return str(source)
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", source)


class Url(str):
    """Printing the settings must not show a credential."""

    def __repr__(self) -> str:
        return repr(shown(self))


class Image(NamedTuple):
    """`reference` is a digest or a tag."""

    registry: str
    repository: str
    reference: str

    @classmethod
    def parse(cls, url: str) -> Image:
        if not (match := _IMAGE.fullmatch(url)):
            raise ValueError(
                "expected oci://registry/repository:tag or @sha256:DIGEST, with the repository "
                "in lower case; `docker login` gives the password"
            )
        return cls(match[1].lower(), match[2], match[4] or match[3] or "latest")

    @property
    def is_by_digest(self) -> bool:
        return ":" in self.reference


def split(text: str) -> list[str]:
    items = []
    while text := re.sub(rf"^[:\s]+|^[,;][,;:\s]*(?={_START}|[/.~]|\Z)", "", text):
        if match := _URL.match(text) or _PATH.match(text):
            items.append(match[0].strip())
            text = text[match.end() :]
    return list(filter(None, items))


def parse(text: str) -> str:
    """A Url, or the path of a file:// URL. The error never quotes the text."""
    scheme, _, rest = text.strip().partition("://")
    scheme = scheme.lower()
    if scheme == "file" and rest.startswith("/"):
        return unquote(rest)
    if re.search(r"""^["'`]|["`]$""", text.strip()):
        raise ValueError("its quotes would be part of the URL; leave them out")
    if scheme not in SCHEMES:
        raise ValueError(f"expected a path, or a URL with {', '.join(f'{s}://' for s in SCHEMES)}")
    if re.search(r"\$[A-Za-z_{(]", rest.partition("?")[0]):
        raise ValueError("no shell has expanded its $; write the URL in full")
    if re.search(r"\s", rest) or not rest.isprintable():
        raise ValueError("a URL has no spaces or comments; write a space as %20")
    url = Url(f"{scheme}://{rest}")
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ValueError("its port is no number; percent-encode / ? # in a password") from None
    if scheme == "oci":
        Image.parse(url)
    elif not parts.hostname or not (parts.query or parts.path.rpartition("/")[2]):
        raise ValueError("expected the URL of a file, as in https://host/kernels.bundle")
    elif not scheme.startswith("http") and (parts.username or parts.query):
        raise ValueError("expected a bucket and a path; credentials go in the cloud's variables")
    return url
