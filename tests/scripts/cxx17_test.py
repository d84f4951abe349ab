"""Compiling as C++17 says what to do. Usage: cxx17_test.py COMPILER LIBTORCH_FOLDER"""

import subprocess
import sys
import unittest
from pathlib import Path

COMPILER, TORCH = sys.argv[1:3]
INCLUDE = Path(__file__).parents[2] / "include"


def errors(header):
    folders = [INCLUDE, f"{TORCH}/include", f"{TORCH}/include/torch/csrc/api/include"]
    command = [COMPILER, "-std=c++17", "-fsyntax-only", *(f"-I{f}" for f in folders), "-xc++", "-"]
    source = f"#include <ampengine/{header}>\n"
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    return [line for line in result.stderr.splitlines() if "error: " in line]


class Cxx17(unittest.TestCase):
    def test_the_whole_library_gives_one_error(self):
        (only,) = errors("ampengine.h")
        self.assertIn("-std=c++20", only)

    def test_a_single_header_stops_at_that_error(self):
        first, _stop = errors("amp/initialize.h")
        self.assertIn("-std=c++20", first)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
