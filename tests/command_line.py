"""Runs a command in this process, or at a terminal."""

import json
import os
import pty
import subprocess
import sys

from click.testing import CliRunner

from kernelcache._cli import main


def cli(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def data(*args, status=0):
    return json.loads(cli(*args, "--json", status=status))


def in_terminal(project, *args, typed=b"", **env):
    ours, theirs = pty.openpty()
    env = project.env | {"TERM": "xterm", "COLUMNS": "200", "NO_COLOR": ""} | env
    command = [sys.executable, "-m", "kernelcache", *args]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        os.write(ours, typed)
        said = b""
        try:
            while chunk := os.read(ours, 65536):
                said += chunk
        except OSError:  # the terminal has closed
            os.close(ours)
    return said.decode()
