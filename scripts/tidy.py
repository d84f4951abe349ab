"""Runs clang-tidy on the project's C++ files that some builds compile.

Usage: tidy.py CLANG_TIDY BUILD_FOLDER...

Files that the build compiles as one are checked as one, which takes about a minute. So a pass is
remembered in the user's cache folder, and the file is checked again only when it, a project file
that it includes, its flags or the checks change.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE_FOLDERS = [
    ROOT / name for name in ("include", "src", "lm", "tests", "examples", "bench", "python")
]
INCLUDE_FOLDERS = [*SOURCE_FOLDERS, ROOT / "examples/gpt"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ampengine-tidy"
GCC_ONLY = {"-Wno-maybe-uninitialized", "-fopenmp", "-c"}


def clang_flags(command: str) -> list[str]:
    """The flags of a compile command, without its files."""
    words = iter(shlex.split(command)[1:])
    flags = []
    for word in words:
        if word == "-o":
            next(words)
        elif word not in GCC_ONLY and not word.endswith((".cpp", ".cxx")):
            flags.append(word)
    return flags


def with_headers(file: Path, found: set[Path]) -> set[Path]:
    found.add(file)
    for name in re.findall(r'^#include ["<](.+)[">]', file.read_text(), re.MULTILINE):
        for header in (folder / name for folder in [file.parent, *INCLUDE_FOLDERS]):
            if header.is_file() and header not in found:
                with_headers(header, found)
    return found


def check(tidy: str, version: bytes, file: Path, flags: list[str]) -> bool:
    digest = hashlib.sha256(version + " ".join(flags).replace(str(ROOT), "").encode())
    for part in sorted(with_headers(file, {ROOT / ".clang-tidy"})):
        digest.update(part.read_bytes().replace(bytes(ROOT), b""))  # a unity file names its parts
    stamp = CACHE / digest.hexdigest()
    if stamp.exists():
        return True
    result = subprocess.run(
        [tidy, "--quiet", str(file), "--", *flags], capture_output=True, text=True, check=False
    )
    passed = result.returncode == 0
    print(f"clang-tidy {file.relative_to(ROOT)}: {'ok' if passed else 'FAILED'}", flush=True)
    if passed:
        stamp.touch()
    else:
        print(result.stdout + result.stderr, flush=True)
    return passed


def main(tidy: str, builds: list[str]) -> int:
    files: dict[Path, list[str]] = {}
    for build in builds:
        for entry in json.loads((Path(build) / "compile_commands.json").read_text()):
            file = Path(entry["file"]).resolve()
            own = file.suffix == ".cpp" and any(map(file.is_relative_to, SOURCE_FOLDERS))
            if own or file.name.startswith("unity_"):
                files.setdefault(file, clang_flags(entry["command"]))
    CACHE.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([tidy, "--version"])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda item: check(tidy, version, *item), files.items()))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
