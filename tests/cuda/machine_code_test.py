"""Checks the kernels' machine code, for each GPU architecture that was built.

Usage: machine_code_test.py CUOBJDUMP PLANTED_FAULTS OBJECT...
"""

import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

CUOBJDUMP, PLANTED, *OBJECTS = sys.argv[1:]
# The kernels that stream tensors through memory, and the one of them that only reads.
HOT = r"ChunkKernel|run_teams"
READ_ONLY = r"GradientPass<true>"


def kernels_in(file):
    """Each kernel's resources and instructions, by architecture and name."""
    env = os.environ | {"NVDISASM_PATH": str(Path(CUOBJDUMP).parent)}
    dump = subprocess.run(
        [CUOBJDUMP, "--dump-sass", "--dump-resource-usage", file],
        env=env,
        capture_output=True,
        check=True,
    ).stdout
    text = subprocess.check_output(["c++filt"], input=dump).decode()
    kernels = {}
    for part in text.split("Fatbin elf code:")[1:]:
        architecture = re.search(r"arch = (\w+)", part)[1]
        _, *pieces = re.split(r"^\s*Function (?:: )?(.*?):?$", part, flags=re.MULTILINE)
        for name, body in zip(pieces[::2], pieces[1::2], strict=True):
            key = f"{architecture} {name}"
            kernels[key] = kernels.get(key, "") + body
    return kernels


def faults(name, code, hot):
    found = []
    stack, local = re.search(r"STACK:(\d+) .*LOCAL:(\d+)", code).groups()
    if int(stack) or int(local) or re.search(r"\b(LDL|STL)\b", code):
        found.append("spills or local memory")
    if hot and not re.search(r"\bLDG\.\S*128", code):
        found.append("no 128-bit load")
    if hot and not re.search(READ_ONLY, name) and not re.search(r"\bSTG\.\S*128", code):
        found.append("no 128-bit store")
    return found


class MachineCode(unittest.TestCase):
    def test_our_kernels_stay_in_registers_and_move_128_bits(self):
        kernels = {}
        for file in OBJECTS:
            kernels |= kernels_in(file)
        self.assertTrue(any(re.search(HOT, name) for name in kernels), list(kernels))
        for name, code in kernels.items():
            with self.subTest(name):
                self.assertIn("EXIT", code)
                self.assertEqual(faults(name, code, hot=re.search(HOT, name)), [])

    def test_planted_faults_are_found(self):
        expected = {
            "spills": ["spills or local memory"],
            "indexes_an_array": ["spills or local memory", "no 128-bit load", "no 128-bit store"],
            "moves_single_words": ["no 128-bit load", "no 128-bit store"],
        }
        kernels = kernels_in(PLANTED)
        self.assertEqual({name.split()[1] for name in kernels}, set(expected))
        for name, code in kernels.items():
            self.assertEqual(faults(name, code, hot=True), expected[name.split()[1]], name)


if __name__ == "__main__":
    if not Path(CUOBJDUMP).is_file():
        print("skipped: there is no cuobjdump")
        sys.exit(77)
    unittest.main(argv=sys.argv[:1])
