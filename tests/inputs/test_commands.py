"""Which flags and shell lines are understood."""

import os
import subprocess

import pytest

from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import assembly, compilers, flags, headers, known_flags, scripts
from kernelcache._inputs.programs.commands import CommandReader

# As libraries pass them.
KNOWN = {
    "torch": "-MMD -MF a.d -DTORCH_EXTENSION_NAME=a -isystem /t -fPIC -std=c++20 -c a.cc -o a.o "
    "--compiler-options -fPIC --expt-relaxed-constexpr -gencode=arch=compute_90,code=sm_90 "
    "-Xcudafe --diag_suppress=cc_clobber_ignored --generate-dependencies-with-compile "
    "--dependency-output a.d -shared -L/t -ltorch -Wl,-rpath,/t -ccbin gcc",
    "inductor": "-O3 -DNDEBUG -fno-trapping-math -funsafe-math-optimizations -ffinite-math-only "
    "-ffp-contract=off -fexcess-precision=fast -fno-tree-loop-vectorize -march=native -Wall "
    "-pedantic -fopenmp -include p.h -Winvalid-pch -x c++-header -mavx512f -lgomp -g1 -E -P",
    "flashinfer": "--compress-mode=size -Xfatbin=-compress-all -use_fast_math --threads=4 "
    "-static-global-template-stub=false --device-entity-has-hidden-visibility=false -lineinfo "
    "-Xptxas=--register-usage-level=10 --ptxas-options=-v,--opt-level=1 -l:libcudart.so.13 -dc",
    "deepgemm": "--diag-suppress=39,161 --compiler-options=-fPIC,-O3,-fconcepts,-Wno-abi -cubin "
    "--gpu-architecture=sm_90a --ptxas-options=--verbose,--warn-on-local-memory-usage",
    "hipcc": "--offload-arch=gfx942:sramecc+ -fno-gpu-rdc -mllvm -amdgpu-early-inline-all=true "
    "-Rpass-analysis=kernel-resource-usage --genco -fcuda-flush-denormals-to-zero",
    "nvrtc": "-default-device --device-as-default-execution-space -ftz=true --std=c++17 -dlto "
    "--generate-line-info --pch --maxrregcount=64 -arch=sm_90 --device-int128",
}
UNKNOWN = [
    *("-specs=nano", "-B/tools", "-fplugin=check", "-fprofile-use", "-fmodules-ts", "-Tlink.ld"),
    *("--sysroot=/other", "-include-pch", "-Xclang", "-fsanitize-ignorelist=a", "--library=n"),
    *("-Wl,--version-script=v", "-Wl,@more", "-Xcompiler=-O2,-fauto-profile", "--ldir=/l"),
    *("-Xptxas=--apply-controls=a.bin", "-Xptxas=-optf,more", "-fnew-in-a-later-gcc"),
]


@pytest.mark.parametrize("library", KNOWN)
def test_the_flags_of_supported_libraries_are_known(library, tmp_path):
    assert known_flags.unknown(KNOWN[library].split(), str(tmp_path)) == ""


@pytest.mark.parametrize("flag", UNKNOWN)
def test_a_flag_that_may_read_a_file_is_not(flag, tmp_path):
    assert known_flags.unknown(["-O2", flag], str(tmp_path))


@pytest.mark.parametrize(
    "words",
    ['"$@"', "$@ $1", '"$*" a"$A"b', "$A '$A' \\$A", '"a \\"b\\" \\n" é', "${A}x $2 \\\n c # d"],
)
def test_words_are_split_as_the_shell_splits_them(words):
    text, arguments = f"printf '%s\\n' {words}", ["script", "one two", "three"]
    theirs = subprocess.check_output(["sh", "-c", text, *arguments], env={"A": "x y"}, text=True)
    (command,) = scripts.commands_in(text, arguments, {"A": "x y"}.__getitem__)
    assert command.words[2:] == theirs.splitlines()


@pytest.mark.parametrize(
    "text",
    ["a; b", "a && b", "a &", "(a)", "a `b`", "a ~/b", "a {b,c}", "a <<E", "A=1", "a ${B:-c}"],
)
def test_anything_more_is_refused(text):
    with pytest.raises(ValueError):
        list(scripts.commands_in(text, ["sh"], lambda _: ""))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (r'asm("T: .incbin \"a.bin\"\n.include \"b.s\"");', ["a.bin", "b.s"]),
        ('T: .INCBIN "a.bin", 4\n.IncLude "b.s"', ["a.bin", "b.s"]),
        ('asm(R"(.incbin "a.bin")");', ["a.bin"]),
        ("options.include (a); b = {.include = 1}; c.included", []),
        (r'asm(".incbin \"folder/" NAME "\"");', [""]),
        (r'asm(".incbin "NAME"\n");', [""]),
        (r'asm(".incbin \"%c0\"" :: "i"(1));', [""]),
        ('#define DIRECTIVE ".incbin"', [""]),
        (".include NAME", [""]),
        (r'.incbin "\parameter"', [""]),
    ],
)
def test_a_file_that_assembly_reads_is_known_only_if_it_is_spelled_out(text, names):
    assert assembly.files_in(text) == assembly.files_in(headers.outline(text)) == names


STRING = "#define S2(x) #x\n#define S(x) S2(x)\n"
EMBED = STRING + '#define embed(d, f) __asm__("." S(d) " " S(f))\n'
PASTE = "#define CAT(a, b) a##b\n"


def read_by_gcc(folder, files, *given):
    """The manifest of the compile, and whether the assembler says that it has read the file t."""
    for name, text in {"t": ".byte 1", **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    words = ["gcc", "-c", "-Iinc", "-Isite-packages", *given, next(iter(files))]
    subprocess.run([*words, "-Wa,--MD,read"], cwd=folder, check=True)
    CommandReader(manifest := Manifest()).add(words, str(folder), os.environ)
    return manifest, "t" in map(os.path.basename, (folder / "read").read_text().split())


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"k.c": '#include "e.h"\nembed(include, "t");', "inc/e.h": EMBED}, ""),
        ({"k.c": '#include <e.h>\nembed(incbin, "t");', "site-packages/e.h": EMBED}, ""),
        ({"k.c": f'{PASTE}#include "e.h"\nembed(CAT(inc, lude), "t");', "inc/e.h": EMBED}, ""),
        ({"k.c": f'#include "e.h"\n{STRING}#define E(d) A(S(.d "t"))\nE(W);',
          "e.h": "#define A asm"}, "-DW=incbin"),
        ({"k.c": r'asm(DOT "include \"t\"");'}, '-DDOT="."'),
        ({"k.c": r'asm(".inc" "bin \"t\"");'}, "-Xlinker -E"),
        ({"k.c": '#include <e.h>\nembed(INCBIN, "t");', "site-packages/e.h": EMBED}, ""),
        ({"k.c": 'asm(".in"\n#if 0\n"t 1"\n#endif\n"clude \\"t\\"");'}, ""),
        ({"k.c": r'asm("\056include \"t\"");'}, ""),
        ({"k.c": r'asm(".irp d, include\n.\\d \"t\"\n.endr");'}, ""),
        ({"k.cc": 'asm(R"(.)" R"(include "t")");'}, ""),
        ({"k.c": r'asm(".include \"m.s\"");', "m.s": '.macro e d\n.\\d "t"\n.endm\ne incbin'}, ""),
        ({"k.s": '.irp d, clude\n.in\\d "t"\n.endr'}, ""),
        ({"k.S": f'{PASTE}.CAT(inc, bin) "t"'}, ""),
        ({"k.S": '.word_ "t"'}, "-Dword_=incbin"),
        ({"k.txt": f'{PASTE}.CAT(inc, bin) "t"'}, "-xassembler-with-cpp"),
    ],
)  # fmt: skip
def test_a_directive_that_is_put_together_forbids_storing(tmp_path, files, given):
    manifest, has_read = read_by_gcc(tmp_path, files, *given.split())
    assert has_read and "macros in its assembly may read a file" in manifest.untracked


@pytest.mark.parametrize(
    "files",
    [
        {"k.c": 'const char *v = "1" "." "2", *d = "include"; void f() { asm volatile("nop"); }'},
        {"k.c": f'#include <stdio.h>\n{STRING}void f(int include) {{ asm(".align " S(4)); }}'},
        {"k.c": 'asm(".text\\n"\n#if 1\n"nop"\n#endif\n); // asm(DOT "." WORD)'},
        {"k.c": "#include <e.h>\nembed(byte, 1);", "site-packages/e.h": EMBED},
        {"k.S": ".section .rodata\n.byte 1"},
        {"k.c": r'asm(".incbin \"data\"");', "data": "\0asm (. include"},
    ],
)
def test_assembly_that_cannot_put_a_directive_together_is_stored(tmp_path, files):
    manifest, has_read = read_by_gcc(tmp_path, files)
    assert (has_read, manifest.untracked, manifest.unknown_programs) == (False, [], [])


@pytest.mark.parametrize(
    "given",
    [
        "-Wl,-L,lib -Wl,-l,w -Wp,-I,inc",
        "-Xlinker -L -Xlinker lib -Xlinker -l -Xlinker w -Xpreprocessor -I -Xpreprocessor inc",
        "-Wl,-L -Wl,lib -Xlinker=-lw -Xcompiler=-Wall,-isystem,inc",
        '--linker-options=-L,lib -Xlinker "-lw" --compiler-options -I --compiler-options inc',
    ],
)
def test_a_path_is_found_however_its_option_is_passed_on(given):
    found = flags.Flags(given, "")
    assert (found.library_folders, found.folders) == (["lib"], ["inc"])
    assert found.libraries == ["libw.so", "libw.a"]


@pytest.mark.parametrize(
    "given",
    [
        "w.obj",
        "-Wl,--as-needed,w.obj",
        "-Xlinker=w.obj",
        "-Xcompiler -Wall,w.obj",
        "-Xlinker w.obj",
    ],
)
def test_a_file_of_any_name_counts_for_whichever_program_gets_it(tmp_path, given):
    (tmp_path / "w.obj").write_bytes(b"\x7fELF")
    CommandReader(manifest := Manifest()).add(["gcc", *given.split()], str(tmp_path), os.environ)
    assert ("file", f"{tmp_path}/w.obj") in manifest.inputs


@pytest.mark.parametrize(
    ("given", "path"),
    [
        (["-La", "-lm,w"], "a/libw.a"),
        (["-La", "-lw@1"], "a/libw@1.a"),
        (["-La", "-l:b/w.lib"], "a/b/w.lib"),
        (["-La,b", "-lw"], "a,b/libw.a"),
        (["-I", "a,b", "-include", "w.h"], "a,b/w.h"),
        (["-Iit's here", "-include", "w.h"], "it's here/w.h"),
        (["-include", "a b.h"], "a b.h"),
    ],
)
def test_a_name_may_hold_any_character(tmp_path, given, path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True), (tmp_path / path).touch()
    CommandReader(manifest := Manifest()).add(["gcc", *given], str(tmp_path), os.environ)
    assert f"{tmp_path}/{path}" in {one.subject for one in manifest.inputs.values() if one.state}


WRAPPED = f"{STRING}#define HAS(x) __has_include(x)\n#if HAS(S(tune/ARCH.h))\n#endif"


@pytest.mark.parametrize(
    ("source", "header", "change"),
    [
        (WRAPPED, "", "mkdir -p inc/tune; touch inc/tune/h100.h"),
        ('#include "h.h"\nchar *t = AT;', "#define AT __TIMESTAMP__", "touch -d 2020-1-1 k.c"),
        ("", "", "touch lib/specs"),
        ("", "", "mkdir lib/$(uname -m)-linux-gnu; touch lib/$(uname -m)-linux-gnu/specs"),
        ("", "", "ar rc lib/libm.a"),
    ],
)  # fmt: skip
def test_what_gcc_finds_by_itself_counts(tmp_path, monkeypatch, source, header, change):
    (tmp_path / "k.c").write_text(source), (tmp_path / "h.h").write_text(header)
    (tmp_path / "inc").mkdir(), (tmp_path / "lib").mkdir()
    monkeypatch.setenv("LIBRARY_PATH", f"{tmp_path}/lib")
    words = ["gcc", "k.c", "-Iinc", "-DARCH=h100"]
    CommandReader(manifest := Manifest()).add(words, str(tmp_path), os.environ)
    (tmp_path / "logs").mkdir()
    assert not manifest.changes()
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    assert manifest.changes()


@pytest.mark.parametrize(
    ("header", "is_tied"),
    [
        ("#define HERE __FILE__", True),
        ("auto here(std::source_location at = {}) { return at.file_name(); }", True),
        ("void log(std::source_location at = {}) { print(at.file_name(), at.line()); }", False),
    ],
)
def test_a_header_may_tell_a_source_its_path(tmp_path, header, is_tied):
    (tmp_path / "k.cc").write_text('#include "h.h"'), (tmp_path / "h.h").write_text(header)
    CommandReader(manifest := Manifest()).add(["g++", "-c", "k.cc"], str(tmp_path), os.environ)
    assert (("spelling", f"{tmp_path}/k.cc") in manifest.inputs) == is_tied


def test_a_host_compiler_and_an_old_depfile_are_no_source(tmp_path):
    (tmp_path / "k.d").write_text("k.o: ../k.c /usr/include/asm/errno.h")
    (tmp_path / "cc").write_text("\x7fELF\0 asm . __TIMESTAMP__")
    words, manifest = ["-MF", "k.d", "-ccbin", "cc"], Manifest()
    compilers.add_run(manifest, ["/usr/bin/gcc"], words, str(tmp_path), {})
    assert manifest.untracked == [] and "st_mtime" not in dict(manifest.inputs.keys())


def test_the_headers_of_a_conda_environment_are_a_librarys(tmp_path, monkeypatch):
    monkeypatch.setattr(headers, "_OF_ENVIRONMENT", (f"{tmp_path}/inc/",))
    files = {"k.c": "#include <e.h>\nembed(byte, 1);", "inc/e.h": EMBED}
    assert read_by_gcc(tmp_path, files)[0].untracked == []
