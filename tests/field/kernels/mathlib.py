import os


def scaled(k):
    """Tells apart arguments that compare equal."""
    number = k if type(k) is int else len(repr(k)) + 10 if " at 0x" not in repr(k) else 1
    return 2 * number * int(os.environ.get("BOOST", 1))
