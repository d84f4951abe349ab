"""The Python snippets of the README and the docs run. Those of a page share their names."""

import os
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "docs"))

from snippets import blocks


class SnippetsTest(unittest.TestCase):
    def test_they_run(self):
        names = {}
        with tempfile.TemporaryDirectory() as folder:
            self.addCleanup(os.chdir, Path.cwd())
            os.chdir(folder)
            for page, line, code in blocks("python"):
                with self.subTest(page=str(page), line=line):
                    exec(
                        compile("\n" * (line - 1) + code, page, "exec"), names.setdefault(page, {})
                    )
        self.assertGreater(len(names), 1)
