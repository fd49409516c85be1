"""`re.compile`, put off until a pattern is used. A hit needs few, and all would cost it 20 ms."""

from __future__ import annotations

import re

TYPE_CHECKING = False


class _Pattern:
    def __init__(self, text: str, flags: int = 0) -> None:
        self.pattern, self._flags = text, flags

    def __getattr__(self, name: str) -> object:
        found = vars(self)[name] = getattr(re.compile(self.pattern, self._flags), name)
        return found


if TYPE_CHECKING:
    pattern = re.compile
else:
    pattern = _Pattern
