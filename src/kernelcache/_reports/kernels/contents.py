"""An entry's files, kernels and stages. Each library stores them in its own way."""

from __future__ import annotations

import contextlib
import json
import pickletools
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from kernelcache._adapters.triton import packing
from kernelcache._engine.compile import MANIFEST
from kernelcache._model.blob import Data
from kernelcache._model.entry import Entry, stages_address
from kernelcache._model.errors import BadEntry
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.kernels import binaries, cubins, tilelang, tools
from kernelcache._reports.kernels.cubins import Resources
from kernelcache._reports.kernels.tools import Absent

STAGES = ("ir", "ptx", "sass")
# What reading an entry's kernels can raise.
PROBLEMS = (Absent, BadEntry, ValueError)
_AMD_FIGURES = ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")


class Stage(NamedTuple):
    text: str
    # The suffix of a file that would hold it.
    language: str
    # What the reader should know about where it came from.
    note: str = ""


def _joined(parts: Iterable[bytes], language: str, otherwise: str) -> Stage:
    if text := b"\n".join(dict.fromkeys(parts)).decode(errors="replace"):
        return Stage(text, language)
    raise Absent(otherwise)


class Contents:
    """Of any entry that holds cubins, fatbins or PTX. Members raise one of PROBLEMS."""

    def __init__(self, entry: Entry, catalogue: Catalogue) -> None:
        self.entry, self.header, self._catalogue = entry, entry.header, catalogue

    @cached_property
    def files(self) -> Mapping[str, Data]:
        return {name: self.entry.view(name) for name in self.entry.sizes() if name != MANIFEST}

    @cached_property
    def cubins(self) -> list[bytes]:
        found = (cubin for data in self.files.values() for cubin in binaries.cubins_in(data))
        return list(dict.fromkeys(found))

    def kernels(self) -> list[Resources]:
        found = (kernel for cubin in self.cubins for kernel in cubins.kernels_in(cubin))
        return list(dict.fromkeys(one.launched_with(self._dynamic(one.kernel)) for one in found))

    def _dynamic(self, kernel: str) -> object:
        sizes = self.header.meta.get("shared")
        return sizes.get(kernel) if isinstance(sizes, dict) else None

    def stage(self, name: str) -> Stage:
        return {"ir": self._ir, "ptx": self._ptx, "sass": self._sass}[name]()

    def _ir(self) -> Stage:
        raise Absent("its compiler leaves none. Try --ptx or --sass.")

    def _ptx(self) -> Stage:
        found = (text for data in self.files.values() for text in binaries.ptx_in(data))
        why = "it was built without. Add a virtual target, as with `-gencode arch=compute_90,"
        why += "code=compute_90` or TORCH_CUDA_ARCH_LIST=9.0+PTX, or use --sass."
        return _joined(found, "ptx", why if self.cubins else "it holds no GPU code.")

    def _sass(self) -> Stage:
        found = (tools.run("nvdisasm", "-c", "a", given={"a": one})[0] for one in self.cubins)
        why = "it holds no cubin. If it has PTX, build it for a real target, such as sm_90."
        return _joined(found, "sass", why)


class _Triton(Contents):
    """Also the kernels of Inductor and Helion."""

    @cached_property
    def files(self) -> dict[str, bytes]:
        try:
            return packing.unpacked(
                self.entry.payload(packing.PAYLOAD), self.header.meta.get("files")
            )
        except ValueError as error:
            raise BadEntry(str(error)) from None

    def _ending(self, suffix: str) -> list[bytes]:
        return [data for name, data in self.files.items() if name.endswith(suffix)]

    def _dynamic(self, kernel: str) -> object:
        metadata = json.loads(self._ending(".json")[0])
        return metadata.get("shared") if isinstance(metadata, dict) else None

    def kernels(self) -> list[Resources]:
        for assembly in self._ending(".amdgcn"):
            said = dict(re.findall(r"(?m)^[ -]+\.(\w+): +(\S+)$", assembly.decode()))
            registers, spilled, stack = (int(said.get(name, 0)) for name in _AMD_FIGURES)
            name, arch = said.get("name", ""), self.header.parts.get("target", "")
            kernel = Resources(name, arch, registers, 4 * spilled, 4 * spilled, stack, 0)
            return [kernel.launched_with(self._dynamic(name))]
        return super().kernels()

    def _kept(self, language: str) -> Stage:
        why = "Triton kept only the binary. Compile it with TRITON_STORE_BINARY_ONLY unset."
        return _joined(self._ending(f".{language}"), language, why)

    def _ir(self) -> Stage:
        return self._kept("ttgir")

    def _ptx(self) -> Stage:
        if self._ending(".hsaco"):
            raise Absent("it is for an AMD GPU. --sass prints its assembly.")
        return self._kept("ptx")

    def _sass(self) -> Stage:
        return self._kept("amdgcn") if self._ending(".hsaco") else super()._sass()


class _Cute(Contents):
    @cached_property
    def cubins(self) -> list[bytes]:
        """Each of its files has the same ones, and the library is not compressed."""
        name = "library" if "library" in self.entry else "module"
        return list(dict.fromkeys(binaries.cubins_in(self.entry.view(name))))

    def _beside(self, name: str, language: str) -> Stage:
        kept = self._catalogue.entry_at(stages_address(self.header.address))
        holders = (one for one in (self.entry, kept) if one is not None and name in one)
        why = "an earlier release stored it, or that part was trimmed or is only in the remote. "
        why += "Run the program once with KERNELCACHE_RECOMPILE=1, or try `kernelcache pull`."
        why = why if self.cubins else "it holds no GPU code."
        return _joined((one.payload(name) for one in holders), language, why)

    def _ir(self) -> Stage:
        return self._beside("ir", "mlir")

    def _ptx(self) -> Stage:
        return self._beside("ptx", "ptx")


class _TileLang(Contents):
    def _ir(self) -> Stage:
        """The source that TileLang lowers a kernel to."""
        is_python = self.header.parts.get("back end") == "cutedsl"
        return _joined(
            [self.entry.payload(tilelang.SOURCE)], "py" if is_python else "cu", "it is empty."
        )

    def _ptx(self) -> Stage:
        with contextlib.suppress(Absent):
            return super()._ptx()
        ptx = tilelang.compile_to_ptx(self.entry.payload(tilelang.SOURCE), self.header.parts)
        return Stage(ptx, "ptx", "TileLang keeps no PTX, so nvcc made this from the stored source.")


class _Graph(Contents):
    """torch's pickle has its kernels' cubins. Their own entries have the other stages."""

    @cached_property
    def _sources(self) -> list[str]:
        texts = (value for _, value, _ in pickletools.genops(self.entry.payload("pickle")))
        return [text for text in texts if isinstance(text, str) and "def call(" in text]

    @cached_property
    def _own_entries(self) -> list[Contents]:
        return list(self._find_own_entries()) if self.cubins else []

    def _find_own_entries(self) -> Iterator[Contents]:
        wanted = set(self.cubins)
        names = {kernel.kernel for cubin in wanted for kernel in cubins.kernels_in(cubin)}
        for stored, header in self._catalogue.newest_first():
            is_named = header.codec == "triton" and header.op.rpartition(".")[2] in names
            if is_named and (entry := self._catalogue.entry_at(stored.address)):
                if wanted.intersection((one := _Triton(entry, self._catalogue)).cubins):
                    wanted.difference_update(one.cubins)
                    yield one
                if not wanted:
                    return

    def kernels(self) -> list[Resources]:
        known = {cubin: one for one in self._own_entries for cubin in one.cubins}
        found = (known[c].kernels() if c in known else cubins.kernels_in(c) for c in self.cubins)
        return [kernel for kernels in found for kernel in kernels]

    def _ir(self) -> Stage:
        return _joined(map(str.encode, self._sources), "py", "torch stored no generated code.")

    def _ptx(self) -> Stage:
        found = [one.stage("ptx").text.encode() for one in self._own_entries]
        why = "a graph holds none. Give one of the kernels that `kernelcache ls triton_` lists."
        stage = _joined(found, "ptx", why)
        missing = len(self.cubins) - len(found)
        return stage._replace(note=f"{missing} of its kernels have no entry." if missing else "")


def contents_of(entry: Entry, catalogue: Catalogue) -> Contents:
    header, kind = entry.header, Contents
    if header.codec == "triton" and packing.PAYLOAD in entry:
        kind = _Triton
    elif header.codec == "cutedsl" and "module" in entry:
        kind = _Cute
    elif tilelang.SOURCE in entry:
        kind = _TileLang
    elif header.dsl in ("inductor", "aot_autograd") and "pickle" in entry:
        kind = _Graph
    return kind(entry, catalogue)
