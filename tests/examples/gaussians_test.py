"""The example that fits Gaussians. Usage: gaussians_test.py PATH_TO_PROGRAM"""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAM = sys.argv.pop(1)


class GaussiansTest(unittest.TestCase):
    def test_it_grows_resumes_at_the_new_size_and_draws_the_picture(self):
        with tempfile.TemporaryDirectory() as name:
            whole, broken = Path(name, "whole"), Path(name, "broken")
            for folder, steps in ((whole, 95), (broken, 60), (broken, 95)):
                output = subprocess.check_output(
                    [PROGRAM, f"--out={folder}", f"--steps={steps}"], text=True
                )
            self.assertGreater(int(re.match(r"starting at step 50 with (\d+)", output)[1]), 24)
            fitted, target = ((whole / f"{x}.ppm").read_bytes() for x in ("fitted", "target"))
            self.assertEqual((broken / "fitted.ppm").read_bytes(), fitted)
        self.assertEqual(len(fitted), len(b"P6\n64 64\n255\n") + 64 * 64 * 3)
        error = sum((a - b) ** 2 for a, b in zip(fitted, target, strict=True))
        self.assertLess(error, 0.2 * sum(b**2 for b in target))


if __name__ == "__main__":
    unittest.main()
