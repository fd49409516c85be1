"""For the libraries that compile C++ or CUDA text. The number comes in as the macro N."""

import ctypes
import os
import re
import sys
import tempfile

import probe

ON_HOST = 'extern "C" int number() { return N; }'
ON_GPU = 'extern "C" __global__ void fill(int* x) { *x = N; }'


def arch():
    return os.environ.get("ARCH", "90a")


def folder():
    """Each build gets a new folder of the library's, as on another host."""
    os.makedirs(os.environ["BUILD_FOLDERS"], exist_ok=True)
    return tempfile.mkdtemp(dir=os.environ["BUILD_FOLDERS"])


def count_starts(is_compile):
    """Counts the commands for which this is true."""
    if not hasattr(probe, "is_compile"):
        sys.addaudithook(
            lambda event, args: (
                event == "subprocess.Popen" and probe.is_compile(args[1]) and probe.compiled()
            )
        )
    probe.is_compile = is_compile


def count_ninja():
    count_starts(lambda words: words[:2] == ["ninja", "-v"])


def call(path):
    return ctypes.CDLL(str(path)).number()


def stored_by(ptx):
    """Only a GPU can launch it, so this reads the number that it stores."""
    return int(re.search(rb"mov.[bsu]32\s+%r\d+, (\d+);", ptx)[1])


def stored_in_cubin(cubin):
    """The number that MOV, IMAD.MOV or HFMA2 puts in a register, in code for sm_80 or sm_90."""
    found = re.findall(rb"(?s)(?:\x02\x78.\x00|[\x24\x35]\x74.\xff)(..)\x00\x00", cubin)
    return max(int.from_bytes(number, "little") for number in found)
