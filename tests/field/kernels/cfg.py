import os

N = 111 * int(os.environ.get("TILE", 1))
