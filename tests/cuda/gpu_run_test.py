"""The order and the failures of ./run gpu, with shell scripts in the place of the programs."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/gpu_run.py"
FAKE_TOOLS = Path(__file__).resolve().parent / "stand_in/bin"
TESTS = """
case "$*" in
  *list_tests*) printf 'Good.\\n  A/cuda\\nBad.\\n  B/cuda\\nAbsent.\\n  C/cuda\\n' ;;
  *Absent*) exit 77 ;;
  *Bad*) echo '[  FAILED  ] Bad.B/cuda, where'; exit 1 ;;
  *) echo '[  PASSED  ] 1 test.' ;;
esac
"""


class GpuRun(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(suffix=" with a space")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_script(self, *flags, **programs):
        for name, body in programs.items():
            (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.folder / name).chmod(0o755)
        command = [sys.executable, SCRIPT, "--torch", self.folder]
        command += ["--programs", self.folder, "--out", self.folder / "out", *flags]
        env = os.environ | {"PATH": f"{FAKE_TOOLS}:{os.environ['PATH']}"}
        return subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=100, check=False
        )

    def test_it_goes_on_after_a_failure_a_crash_and_a_hang(self):
        gpt = 'case "$*" in *muon*) echo so far; sleep 1000 ;; *fp16*) kill -SEGV $$ ;; esac'
        result = self.run_script("--seconds", "16", ampengine_tests=TESTS, gpt=gpt)
        self.assertEqual(result.returncode, 1, result.stderr)
        summary = (self.folder / "out/summary.md").read_text()
        for part in (
            "| example, bf16 | passed |",
            "| example, fp16 weights | FAILED with status -11 |",
            "| example, every saving | out of time |",
            "| benchmark, headline | FAILED with status 1 |",
            "| compute-sanitizer synccheck | passed |",
        ):
            self.assertIn(part, summary)
        self.assertIn("so far", (self.folder / "out/example.log").read_text())
        self.assertLessEqual(len(list((self.folder / "out").iterdir())), 8)

    def test_each_suite_has_a_row_that_names_its_failed_tests(self):
        summary = self.run_script(ampengine_tests=TESTS).stdout
        self.assertIn("| tests, Good | passed |", summary)
        self.assertIn("| tests, Absent | skipped |", summary)
        self.assertIn("| tests, Bad | FAILED with status 1 Bad.B/cuda |", summary)
        self.assertIn("| example, bf16 | FAILED to start", summary)

    def test_only_a_rehearsal_can_find_the_stand_in(self):
        for flags, expected in (([], False), (["--rehearse"], True)):
            gpt = 'echo "$LD_LIBRARY_PATH $LD_PRELOAD"'
            summary = self.run_script(*flags, ampengine_tests=TESTS, gpt=gpt).stdout
            self.assertEqual("not a GPU run" in summary, expected)
            self.assertEqual("stand_in" in (self.folder / "out/example.log").read_text(), expected)

    def test_bad_arguments_are_refused_before_anything_is_written(self):
        self.assertIn("holds no programs", self.run_script().stderr)
        self.assertIn("--seconds is 0", self.run_script("--seconds", "0").stderr)
        self.assertFalse((self.folder / "out").exists())


if __name__ == "__main__":
    unittest.main()
