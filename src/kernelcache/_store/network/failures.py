"""How a server fails, in words that hold no credential."""

from __future__ import annotations

import re
import urllib.parse

from kernelcache._host import environment
from kernelcache._model.errors import cause


class Unavailable(Exception):
    """The server cannot be used now. The text says why, and holds no credential."""


class Late(Unavailable):
    """The server has been silent for too long."""


class Denied(Unavailable):
    """The server is up, and says that it does not have this or will not allow it."""


def described(error: BaseException, url: str) -> str:
    """A library's error in a few words. Its own text quotes requests, and whole responses."""
    text = str(error) if isinstance(error, (Unavailable, ValueError)) else cause(error)
    status = re.search(r"status code: (\d{3}[ A-Za-z]*)", str(error))
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    system = re.search(r'Os \{[^}]*message: "([^"]+)"', str(error))
    if status:
        text = status[1].strip() + (f", {code[1]}" if code else "")
    elif system:
        text = system[1].lower()
    text = re.sub(r"^.*Error performing \w+ \S+ in .*? - ", "", text)
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=\w)\?\S+=\S*", "", text.partition("\n")[0])
    for password in re.findall(r"://[^@]*?([^:@]+)@|password=([^&]+)", url):
        for spelling in filter(None, (*password, *map(urllib.parse.unquote, password))):
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", text)
    return environment.redactor().text(text)[:300].rstrip(".")
