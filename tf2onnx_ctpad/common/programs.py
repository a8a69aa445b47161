"""Running compilers and other programs."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.errors import CtpadError


def execute(command: Sequence[PathLike]) -> str:
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        raise CtpadError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        lines = result.stdout.strip().splitlines()
        cause = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "no output")
        raise CtpadError(f"{Path(command[0]).name} failed: {cause.strip()}")
    return result.stdout


def shell_word(text: PathLike) -> str:
    """Quote `text` for a command that the user will paste. cmd.exe does not know single quotes."""
    return subprocess.list2cmdline([text]) if sys.platform == "win32" else shlex.quote(str(text))


def find_compiler(language: str, variable: str, usual: list[str]) -> str:
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        raise CtpadError(
            f"no {language} compiler was found ({', '.join(names)}). Install {usual[0]}, or name one in {variable}"
        )
    return found
