"""Compilers that log each start, and hosts that have none."""

import os
import shutil

from harness import CUDA_HOME, with_native_libraries

TRUST = {"KERNELCACHE_TRUST_TOOLCHAIN": "1"}
# A launcher, as ccache is, is trusted to leave the output alone. So this one may have a loop.
_LAUNCHER = """#!/bin/sh
name=${1##*/} real=$1 && shift
echo "$name $*" >>"$STARTS"
case " $* " in *" -c "*|*" -cubin "*) while [ -e "$HOLD" ]; do sleep 0.05; done ;; esac
exec "$real" "$@"
"""
_WRAPPER = '#!/bin/sh\nexec {launcher} {real} "$@"\n'


class Tools:
    """Puts logging wrappers of c++, nvcc and ninja on the project's PATH."""

    def __init__(self, project):
        self.folder, self._log = project.base / "tools", project.base / "starts"
        self.hold = project.base / "hold"  # compiles wait while this file exists
        self.folder.mkdir()
        self._log.touch()
        (launcher := project.base / "ccache").write_text(_LAUNCHER)
        launcher.chmod(0o755)
        real = {name: shutil.which(name) for name in ("c++", "ninja")}
        for name, path in (real | {"nvcc": f"{CUDA_HOME}/bin/nvcc"}).items():
            (self.folder / name).write_text(_WRAPPER.format(launcher=launcher, real=path))
            (self.folder / name).chmod(0o755)
        with_native_libraries(project).env |= {
            "PATH": f"{self.folder}:{project.env['PATH']}",
            "CXX": "c++",
            "STARTS": str(self._log),
            "HOLD": str(self.hold),
            "HOME": str(project.base / "home"),
        }

    def starts(self):
        return self._log.read_text().splitlines()

    def take(self):
        """The starts since the last call."""
        lines = self.starts()
        self._log.write_text("")
        return lines

    def compiles(self):
        return sum(bool({"-c", "-cubin", "-ptx"} & {*line.split()}) for line in self.take())


def runtime_image(project):
    """The variables of a host that has no compiler, no toolkit and no ninja."""
    folder = project.base / "runtime"
    folder.mkdir(exist_ok=True)
    for name in ("sh", "which"):
        if not (folder / name).exists():
            (folder / name).symlink_to(shutil.which(name))
    return {"PATH": folder, "CUDA_HOME": folder, "HOME": folder, "LIBRARY_PATH": None}


def edit_unseen(project, name, old, new):
    """An edit that keeps the file's time, as a copy from an archive does."""
    before = (project.root / name).stat()
    project.edit(name, old, new)
    os.utime(project.root / name, ns=(before.st_atime_ns, before.st_mtime_ns))
