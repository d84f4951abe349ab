"""The docs' commands, CMake lines and links exist. Usage: docs_test.py PATH_TO_GPT"""

import re
import subprocess
import sys
import unittest

from snippets import PAGES, ROOT, blocks

GPT = sys.argv.pop(1)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


class DocsTest(unittest.TestCase):
    def test_every_block_is_in_a_language_that_a_test_covers(self):
        for page in PAGES:
            languages = set(re.findall(r"^```(\w+)", page.read_text(), re.MULTILINE))
            self.assertLessEqual(languages, {"cpp", "python", "sh", "cmake"}, page)

    def test_commands_have_their_flags_and_files(self):
        usage = subprocess.check_output([ROOT / "run", "--help"], text=True)
        lines = [line for _, _, code in blocks("sh") for line in code.splitlines()]
        self.assertGreater(len(lines), 10)
        for line in lines:
            for command in re.findall(r"\./run (\w+)", line):
                self.assertRegex(usage, rf"\n  (\w+, )?{command}\b")
            for file in re.findall(r"\bexamples/[\w/]+\.py", line):
                self.assertTrue((ROOT / file).exists(), line)
            if line.startswith("./run gpt "):
                known = subprocess.check_output([GPT, "--help"], text=True)
                self.assertLessEqual(
                    *(set(re.findall(r"--[a-z-]+", x.split("#")[0])) for x in (line, known))
                )

    def test_cmake_commands_are_those_of_the_projects_that_ci_builds(self):
        projects = [
            *ROOT.glob("examples/*/CMakeLists.txt"),
            ROOT / "tests/fetch_content/CMakeLists.txt",
        ]
        built = "".join(each.read_text() for each in projects)
        for page, _, code in blocks("cmake"):
            for word in re.findall(r"\w+\(|ampengine::\w+|[A-Z_]{7,}", re.sub("#.*", "", code)):
                self.assertIn(word, built, page)

    def test_links_lead_somewhere(self):
        for page in [*PAGES, ROOT / "CHANGELOG.md"]:
            for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
                target = page.parent / file if file else page
                self.assertTrue(target.exists(), f"{page}: {file}")
                if anchor:
                    self.assertIn(anchor, anchors(target), f"{page}: {file}")


if __name__ == "__main__":
    unittest.main()
