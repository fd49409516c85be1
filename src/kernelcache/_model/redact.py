"""Keeps the environment's secrets out of entries and events."""

from __future__ import annotations

from collections.abc import Mapping

from kernelcache._model import pattern
from kernelcache._model.key import digest

# Longer values are cut. A digest of the whole still tells them apart.
MAX_SHOWN = 200

_SECRET_NAME = pattern(r"KEY|TOKEN|SECRET|PASS(?!ES)|CRED|AUTH|COOKIE|PRIVATE|DSN|_PWD|(^|_)PIN$")
_URL_PASSWORD = pattern(r"://[^/@\s:]*:([^@\s]+)@")
_COMPILER_SETTING = pattern(
    r"(CUTE_(EXPERIMENTAL_)?DSL|QUACK|FLASH_ATTENTION|TRITON|TILELANG|TL|HELION|NVCC|PTXAS)_\w+"
    r"|CUDA_HOME|CUDA_PATH|CC|CXX|C(XX|PP)?FLAGS"
)
_QUOTED = pattern(r"""(['"])(.*?)\1""")
_HARMLESS = pattern(r"[\w.-]{0,12}|[a-z_]{1,24}")
# Shorter values occur in any text by chance.
_MIN_SECRET = 4


def masked(value: str) -> str:
    return "#" + digest(value)[:12]


def shown_variable(name: str, value: str) -> str:
    """Only a known compiler setting is shown as it is."""
    if _COMPILER_SETTING.fullmatch(name) and not _secrets_in(name, value):
        return shortened(value) or "empty"
    return masked(value)


def shortened(text: str) -> str:
    return text if len(text) <= MAX_SHOWN else f"{text[: MAX_SHOWN - 16]}...{masked(text)}"


def _secrets_in(name: str, value: str) -> list[str]:
    is_secret = _SECRET_NAME.search(name.upper()) and name != "KERNELCACHE_TRUSTED_KEYS"  # public
    return [value] if is_secret else _URL_PASSWORD.findall(value) if "@" in value else []


class Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        found = {s for name, value in environment.items() for s in _secrets_in(name, value)}
        found |= {repr(secret)[1:-1] for secret in found}
        self._secrets = sorted((s for s in found if len(s) >= _MIN_SECRET), key=len, reverse=True)
        self._values = [value for value in environment.values() if len(value) >= _MIN_SECRET]

    def text(self, text: str) -> str:
        """For what a user passed or raised: masks the values that look like credentials."""
        for secret in self._secrets:
            if secret in text:
                text = text.replace(secret, masked(secret))
        return text

    def constant(self, text: str) -> str:
        """For what we found by ourselves: masks text that may stem from any variable."""
        for _, string in _QUOTED.findall(text):
            is_related = len(string) >= _MIN_SECRET and any(
                string in value for value in self._values
            )
            # A longer string could be a secret in another encoding.
            if is_related or not _HARMLESS.fullmatch(string):
                return masked(text)
        return self.text(text)
