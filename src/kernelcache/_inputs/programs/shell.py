"""Reads a shell script for the commands that it may run, and the files and variables it uses.

Every branch counts. A variable holds all the values that it may have, and a value that only
running the script would tell is UNKNOWN.
"""

from __future__ import annotations

import glob
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from kernelcache._inputs.kinds import EXISTS, FILE, FOLDER, PROGRAM, VARIABLE
from kernelcache._inputs.manifest import Manifest

_T = TypeVar("_T")
UNKNOWN = "\0"
# A command's words, its folder, its variables, and the file that is its input if any.
Run = Callable[[list[str], str, Mapping[str, str], str], None]

_OPERATOR = re.compile(r"\d*(?:<<-?|<<<|>>|[<>]&|[<>])|&>|&&|\|\||;;|[;&|()\n]")
_BLANK = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENS, _CLOSES = ("if", "while", "until", "for", "case", "{"), ("fi", "done", "esac", "}")
_SKIPPED = ("then", "else", "elif", "do", "!", "exec", "time", "builtin", "function")
# These read nothing but their arguments.
_BUILTINS = {
    *("echo", "printf", "set", "exit", "return", "shift", ":", "true", "false", "trap", "wait"),
    *("unset", "umask", "ulimit", "break", "continue", "let", "pwd", "shopt", "kill"),
}
_MAX_VALUES = 32


def _closing(text: str, at: int) -> int:
    """The index after the quote, substitution or other piece of a word that starts at `at`."""
    if text[at] in "\\'`":
        return at + 2 if text[at] == "\\" else text.index(text[at], at + 1) + 1
    opening = text[at : at + 2] if text[at] == "$" else text[at]
    end = {'"': '"', "$(": ")", "${": "}", "(": ")"}.get(opening)
    if end is None:
        return at + 1
    at += len(opening)
    while text[at] != end:
        at = at + 1 if end == '"' and text[at] in "'(" else _closing(text, at)
    return at + 1


def _tokens(text: str) -> Iterator[str]:
    at, document = 0, ""
    while at < len(text):
        start = at
        if found := _BLANK.match(text, at) or _OPERATOR.match(text, at):
            at = found.end()
            if found[0] == "\n" and document:  # its text counts as one quoted word
                end = re.compile(rf"^\t*{re.escape(document)}$|\Z", re.M).search(text, at)
                assert end
                yield from (";", ":", '"{}"'.format(text[at : end.start()].replace('"', "")))
                at, document = end.end(), ""
            elif found[0].endswith(("<<", "<<-")):
                document = text[at:].split()[0].strip("\"'\\;")
            yield from [found[0]] if found.re is _OPERATOR else ()
            continue
        while at < len(text) and text[at] not in " \t\n;&|()<>":
            at = _closing(text, at)
        yield text[start:at]


class Script:
    """`arguments` start with $0. `read` raises ValueError for what it cannot follow."""

    def __init__(
        self,
        manifest: Manifest,
        run: Run,
        arguments: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
    ) -> None:
        self._manifest, self._run, self._arguments, self._env = manifest, run, arguments, env
        self._folders = [cwd]
        self._values: dict[str, list[str]] = {}
        self._functions: set[str] = set()
        # How many branches enclose the command, and whether $1 may be any argument by now.
        self._depth, self._has_shifted = 0, False

    def read(self, text: str) -> None:
        words: list[str] = []
        depth = self._depth
        try:
            tokens = [*_tokens(text), "\n"]
        except IndexError:
            raise ValueError("a quote is not closed") from None
        self._has_shifted |= "shift" in tokens
        for token, following in itertools.pairwise([*tokens, ""]):
            if not _OPERATOR.fullmatch(token) or token[-1] in "<>-" or token.endswith((">&", "<&")):
                words.append(token)
                continue
            if token == "(" and following == ")":
                self._functions.add(words[-1])
                words = []
            is_pattern = token == ")" and "case" in tokens and len(words) < 2
            if "case" in words[:2] or is_pattern or (token == "|" and "*" in "".join(words[:1])):
                self._depth += "case" in words[:2]
                for word in words:
                    self._pieces(word)
            else:
                self._command(words)
            # What follows one of these may not run, or runs in a shell of its own.
            self._depth += token in ("&&", "||", "(", "|", "&") and self._depth == depth
            words = []

    def _command(self, words: list[str]) -> None:
        while words and words[0] in (*_OPENS, *_CLOSES, *_SKIPPED) and words[0] != "for":
            self._depth += words.pop(0) in _OPENS
        words, source = self._without_redirections(words)
        if words[:1] == ["for"]:
            self._depth += 1
            listed = self._fields(words[3:] if words[2:] else ['"$@"'])
            self._assign(words[1], [*itertools.chain(*listed)])
            return
        is_export = words[:1] in (["export"], ["local"], ["readonly"], ["declare"])
        words = words[is_export:]
        while words and (found := _ASSIGNMENT.fullmatch(words[0])):
            self._depth += (is_temporary := bool(words[1:]) and not is_export)
            before = f"${{{found[1]}}}" if found[2] else ""
            self._assign(found[1], [v.replace("\1", " ") for v in self._pieces(before + found[3])])
            self._depth -= is_temporary
            words.pop(0)
        for fields in self._fields([] if is_export else words):
            for folder in list(self._folders) if fields else ():
                self._simple(fields, folder, source)

    def _without_redirections(self, words: list[str]) -> tuple[list[str], str]:
        rest, source, pending = [], "", iter(words)
        for word in pending:
            if not _OPERATOR.fullmatch(word):
                rest.append(word)
                continue
            for name, folder in itertools.product(self._pieces(next(pending, "")), self._folders):
                path = os.path.join(folder, name)
                if word[-1] == ">" and UNKNOWN not in name:
                    if word.endswith(">>") and not path.startswith("/dev/"):
                        self._manifest.add(FILE, path)  # what it holds stays in it
                    if not self._manifest.outputs.holds(path):
                        self._manifest.outputs.optional.add(path)
                    self._manifest.outputs.expect(path)
                elif word.lstrip("0123456789") == "<":
                    self._manifest.add(FILE, source := _known(path))
        return rest, source

    def _simple(self, fields: list[str], folder: str, source: str) -> None:
        name, *given = fields
        if name in ("cd", "pushd"):
            new = os.path.join(folder, _known(given[-1]) if given else os.path.expanduser("~"))
            is_certain = not self._depth and len(self._folders) == 1
            self._folders = _few([*([] if is_certain else self._folders), new])
        elif name in (".", "source"):
            path = os.path.join(folder, _known(given[0]))
            self._manifest.add(FILE, path)
            if os.path.isfile(path):
                with open(path, errors="replace") as file:
                    self.read(file.read())
        elif name in ("[", "[[", "test"):
            for option, word in itertools.pairwise(given):
                if re.fullmatch("-[efdxrsL]", option):
                    kind = FILE if option == "-s" else EXISTS
                    self._manifest.add(kind, os.path.join(folder, _known(word)))
        elif name in ("which", "type") or fields[:2] == ["command", "-v"]:
            self._manifest.add(PROGRAM, _known(fields[-1]))
        elif name == "read":
            for variable in given:
                self._assign(variable, [UNKNOWN])
        elif name == "set" and "--" in given:
            self._arguments, self._has_shifted = [*self._arguments, *given], True
        elif name not in _BUILTINS and name not in self._functions:
            for chosen in _few(list(itertools.product(*self._changed().values()))):
                env = {**self._env, **dict(zip(self._changed(), chosen, strict=True))}
                self._run(given if name == "command" else fields, folder, env, source)

    def _changed(self) -> dict[str, list[str]]:
        """The variables that may matter to a program. Others are usually in lower case."""
        return {name: values for name, values in self._values.items() if name.isupper()}

    def _assign(self, name: str, values: list[str]) -> None:
        earlier = (
            self._value_of(name) if self._depth and name in {*self._values, *self._env} else []
        )
        self._values[name] = _few([*earlier, *values]) or [""]

    def _value_of(self, name: str) -> list[str]:
        arguments = list(self._arguments)
        if name in "@*" or (name.isdigit() and name != "0"):
            if self._functions:  # they may be a function's own
                return [UNKNOWN]
            if name in "@*":
                return ["\1".join(arguments[1:])]
            return (arguments[1:] if self._has_shifted else arguments[int(name) :][:1]) or [""]
        if name in ("0", "BASH_SOURCE", "PWD"):
            return arguments[:1] if name != "PWD" else list(map(os.path.abspath, self._folders))
        if name in ("RANDOM", *"#?$!-"):
            return [UNKNOWN]
        if name not in self._values:
            self._manifest.add(VARIABLE, name)
        return self._values.get(name) or [self._env.get(name, "")]

    def _fields(self, words: list[str]) -> list[list[str]]:
        """Each list of arguments that the words may come to."""
        choices = []
        for word in words:
            lists = [[field for field in text.split("\1") if field] for text in self._pieces(word)]
            if re.search(r"[*?]", re.sub(r"'[^']*'|\"[^\"]*\"|\$\{.*?\}|\$.", "", word)):
                lists = [[p for field in fields for p in self._matches(field)] for fields in lists]
            choices.append(lists)
        return [[*itertools.chain(*lists)] for lists in _few(list(itertools.product(*choices)))]

    def _matches(self, pattern: str) -> list[str]:
        if glob.has_magic(os.path.dirname(pattern)) or len(self._folders) > 1:
            raise ValueError(f"it expands {pattern}")
        self._manifest.add(FOLDER, os.path.join(self._folders[0], os.path.dirname(pattern) or "."))
        return sorted(glob.glob(_known(pattern), root_dir=self._folders[0] or None)) or [pattern]

    def _pieces(self, word: str, is_quoted: bool = False) -> list[str]:
        """The texts that a word may come to, with \\1 between its fields."""
        choices, at = [], 0
        if not is_quoted and word.startswith("~/"):
            word = "${HOME}" + word[1:]
        while at < len(word):
            name = _NAME.match(word, at + 1) if word[at] == "$" else None
            is_text = word[at] == "(" or (is_quoted and word[at] == "'")
            end = name.end() if name else at + 1 if is_text else _closing(word, at)
            piece, at = word[at:end], end
            if len(piece) == 1 or piece[0] in "\\'":
                values = [piece if len(piece) == 1 else piece[1:].removesuffix("'")]
            elif piece[0] == '"':
                values = self._pieces(piece[1:-1], True)
            else:
                values = self._value_of(name[0]) if name else self._substituted(piece)
                values = values if is_quoted else [re.sub(r"\s+", "\1", text) for text in values]
            choices.append(values)
        return ["".join(texts) for texts in _few(list(itertools.product(*choices)))]

    def _substituted(self, piece: str) -> list[str]:
        if piece.startswith("$(("):  # arithmetic, in which a bare name is a variable
            self._pieces(re.sub(r"(?<![\w${/.\"-])([A-Z_]\w*)", r"$\1", piece[3:-2]), True)
            return [UNKNOWN]
        inner = piece[1:-1] if piece[0] == "`" else piece[2:-1]
        if piece[1] != "{" or piece[0] == "`":
            return self._output_of(inner)
        found = re.fullmatch(r"(\w+|[@*])(?:\[[0@]\])?(:?[-=?+]|%/\*)?(.*)", inner, re.DOTALL)
        if found is None:
            raise ValueError(f"it expands {piece}")
        values, operator = self._value_of(found[1]), (found[2] or "").lstrip(":")
        if operator in ("-", "=", "+"):
            other = self._pieces(found[3], True)
            return _few(
                [v for now in values for v in (other if (operator == "+") == bool(now) else [now])]
            )
        if operator == "%/*":
            return [os.path.dirname(value) or value for value in values]
        return [UNKNOWN] if found[3] and operator != "?" else values

    def _output_of(self, command: str) -> list[str]:
        """Known only for the ways in which scripts find their own folder, or a program."""
        folders, self._depth = self._folders, self._depth + 1
        self.read(command)
        self._folders, self._depth = folders, self._depth - 1
        words, outputs = list(_tokens(command)), []
        if words[:1] == ["cd"] and "pwd" in words:
            words = ["realpath", words[2 if words[1] in ("--", "-P") else 1]]
        for fields in [[UNKNOWN]] if any(map(_OPERATOR.fullmatch, words)) else self._fields(words):
            name, last = fields[0], fields[-1]
            if name == "dirname" and UNKNOWN not in last:
                outputs.append(os.path.dirname(last) or ".")
            elif name in ("realpath", "readlink", "pwd") and UNKNOWN not in last:
                outputs += [
                    os.path.realpath(os.path.join(f, last * (name != "pwd"))) for f in folders
                ]
            elif name in ("which", "command"):
                outputs.append(shutil.which(last, path=self._value_of("PATH")[-1]) or "")
            else:
                outputs.append(UNKNOWN)
        return outputs


def _known(word: str) -> str:
    if UNKNOWN in word:
        raise ValueError("it computes a path")
    return word


def _few(values: list[_T]) -> list[_T]:
    if len(values) > _MAX_VALUES:
        raise ValueError("it has too many branches")
    return values
