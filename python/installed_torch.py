"""Tells the build which torch to compile against: the one in the environment that pip installs to.

LibTorch's binary interface changes with each version, so the wheel requires exactly that one. Run
as a script, this prints the torch's folder, for CMake.
"""

import subprocess
import sys
from collections.abc import Mapping
from typing import Any

QUERY = """
import importlib.metadata, importlib.util
print(importlib.metadata.version("torch"))
print(importlib.util.find_spec("torch").submodule_search_locations[0])
"""


def find_torch() -> list[str]:
    """Its version and its folder, or an empty list."""
    # pip hides the environment's packages from a build through PYTHONPATH, which -E ignores.
    for flags in (["-E"], []):
        query = [sys.executable, *flags, "-c", QUERY]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        if found.returncode == 0:
            return found.stdout.splitlines()
    return []


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [] if find_torch() else ["torch>=2.11"]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    version = find_torch()[0].partition("+")[0]
    return {"dependencies": [f"torch=={version}"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(find_torch()[1])
