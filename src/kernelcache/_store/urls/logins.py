"""The logins that `docker login` keeps: in its config file, or in a helper that the file names."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
from typing import Any, NamedTuple

from kernelcache._model.errors import cause
from kernelcache._store.network.failures import Denied

HUB = "registry-1.docker.io"
# Docker's own name for the Hub, in the file and towards helpers.
_HUB_KEY = "https://index.docker.io/v1/"
# In place of a user's name, it says that the secret is an OAuth refresh token.
TOKEN = "<token>"


class Login(NamedTuple):
    user: str
    secret: str


def host_of(name: str) -> str:
    """The file's keys may be URLs."""
    host = re.sub(r"^https?://|/.*", "", name.strip().lower())
    return HUB if host in ("docker.io", "index.docker.io") else host


def find(host: str) -> Login | None:
    """Raises Denied, whose text holds nothing of the file."""
    folder = os.environ.get("DOCKER_CONFIG", "").strip() or os.path.expanduser("~/.docker")
    path = os.path.join(folder, "config.json")
    try:
        with open(path, encoding="utf-8-sig") as file:
            config = json.loads(file.read().strip() or "{}")
        helper = _for_host(config.get("credHelpers"), host) or config.get("credsStore")
        if helper and (login := _from_helper(helper, host)):
            return login
        return _from_file(_for_host(config.get("auths"), host) or {})
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Denied(f"cannot read {path} ({cause(error)})") from None
    except UnicodeDecodeError:
        raise Denied(f"{path} is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise Denied(f"{path} is not JSON ({error.msg}, line {error.lineno})") from None
    except (ValueError, TypeError, AttributeError):
        raise Denied(f"the login for {host} in {path} is not as `docker login` writes it") from None


def _for_host(table: dict[str, Any] | None, host: str) -> Any:
    table = table or {}
    return table.get(host) or next((v for k, v in table.items() if v and host_of(k) == host), None)


def _from_file(entry: dict[str, str]) -> Login | None:
    if entry.get("identitytoken"):
        return Login(TOKEN, entry["identitytoken"])
    if entry.get("auth"):
        # `echo user:password | base64` adds a line end.
        user, secret = base64.b64decode(entry["auth"]).decode().rstrip("\r\n").split(":", 1)
        return Login(user, secret)
    return Login(entry["username"], entry.get("password", "")) if entry.get("username") else None


def _from_helper(name: str, host: str) -> Login | None:
    """None if it has none, or is not installed, as when the file was copied into a container."""
    asked = (_HUB_KEY if host == HUB else host).encode()
    try:
        said = subprocess.run(
            [f"docker-credential-{name}", "get"], input=asked, capture_output=True
        )
    except FileNotFoundError:
        return None
    if said.returncode:
        return None
    try:
        answer = json.loads(said.stdout)
        return Login(answer["Username"], answer["Secret"])
    except (ValueError, LookupError, TypeError):
        raise Denied(f"the answer of docker-credential-{name} is no login") from None
