"""Runs clang-tidy on a build's C++ files, but not on those that have passed before with the same inputs.

A pass is an empty file in `~/.cache/seqkern-tidy`, named by a hash of the tool, its checks, the compile commands and
every file that they read. Any checkout can use it.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PASSES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "seqkern-tidy"


@functools.cache
def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@functools.cache
def _tool() -> str:
    return subprocess.check_output(["clang-tidy", "--version"], text=True) + _digest(CHECKOUT / ".clang-tidy")


def _files_read(command: str, build: Path) -> list[Path]:
    arguments = shlex.split(command)
    arguments[arguments.index("-o") + 1] = "-"
    rule = subprocess.check_output([*arguments, "-M"], cwd=build, text=True)
    _, *files = shlex.split(rule.replace("\\\n", ""))
    return [build / file for file in files]


def _check(build: Path, source: Path, commands: list[str]) -> str:
    inputs = [_tool(), *commands]
    inputs += (f"{file} {_digest(file)}" for command in commands for file in _files_read(command, build))
    passed = PASSES / hashlib.sha256("\n".join(inputs).replace(str(CHECKOUT), "").encode()).hexdigest()
    if passed.exists():
        return "unchanged"
    done = subprocess.run(["clang-tidy", "-quiet", "-p", build, source], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
        return "failed"
    passed.touch()
    return "clean"


def main() -> int:
    """Print the findings and a count. The status is 1 if there are findings, or no files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("folders", type=Path, nargs="+", help="where the files to check are")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    build = arguments.build.resolve()

    commands = defaultdict(list)  # A kernel has one for each instruction set.
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix == ".cc" and any(source.is_relative_to(folder.resolve()) for folder in arguments.folders):
            commands[source].append(entry["command"])

    PASSES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(functools.partial(_check, build), commands, commands.values()))
    print("clang-tidy:", ", ".join(f"{results.count(kind)} {kind}" for kind in ("unchanged", "clean", "failed")))
    return int(not results or "failed" in results)


if __name__ == "__main__":
    sys.exit(main())
