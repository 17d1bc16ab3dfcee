"""Finding and running the `ferrule` command."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Mapping, NoReturn


class Error(Exception):
    """The command could not do what was asked. The text is its message."""


class UsageError(Error, ValueError):
    """It has refused a host, a rate or another argument, and has done nothing."""


class CommandFailed(Error, subprocess.CalledProcessError):
    """A command on a host has failed. Unlike its base class, this shows the output."""

    def __str__(self) -> str:
        parts = [super().__str__(), self.stdout, self.stderr]
        return "\n".join(str(part).rstrip() for part in parts if part)


def find_command() -> str:
    """The path of the command that was installed with this package, or else of the PATH's."""
    # PREFIX/lib/python3*/*-packages, or the prefix itself after `pip install --target`.
    modules = Path(__file__).absolute().parent.parent
    is_in_lib = modules.parent.parent.name in ("lib", "lib64")
    prefix = modules.parents[2] if is_in_lib else modules
    found = shutil.which(str(prefix / "bin" / "ferrule")) or shutil.which("ferrule")
    if found is None:
        raise Error("the ferrule command is neither installed with this package nor on the PATH")
    return found


def options(values: Mapping[str, object]) -> list[str]:
    """Turns `peer_timeout=2` into `--peer-timeout=2`, True into `on`, and None into nothing."""

    def text(value: object) -> str:
        return ("on" if value else "off") if isinstance(value, bool) else str(value)

    given = ((name, value) for name, value in values.items() if value is not None)
    return [f"--{name.replace('_', '-')}={text(value)}" for name, value in given]


def fail(status: int, stderr: str) -> NoReturn:
    """Raises the exception for a run of the command that has ended like this."""
    message = stderr.strip() or f"ferrule has ended with status {status}"
    raise (UsageError if status == 2 else Error)(message)


def call(*words: str) -> str:
    """Runs the command and returns its output. Its warnings go to our stderr."""
    done = subprocess.run(
        [find_command(), *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0:
        fail(done.returncode, done.stderr)
    sys.stderr.write(done.stderr)
    return done.stdout
