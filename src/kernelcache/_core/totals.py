"""Running counts."""


class Totals:
    """Of one function in this process. A miss is a real compile."""

    __slots__ = ("hits", "misses")

    def __init__(self) -> None:
        self.hits = 0
        self.misses = 0
