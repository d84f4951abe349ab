"""Finds the code blocks of the README and the docs. Run, it writes the C++ ones as one file.

Usage: snippets.py OUT
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    """Each block's page, first line's number and text."""
    for page in pages:
        text = page.read_text()
        for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            yield page.relative_to(ROOT), text.count("\n", 0, found.start(1)) + 1, found[1]


def as_cpp():
    yield '#include "docs/around_snippets.h"'
    for number, (page, line, code) in enumerate(blocks("cpp", PAGES[1:])):  # the README's is built
        code = f'\n#line {line} "{page}"\n' + re.sub("#include.*", "", code)
        member = code if " override {" in code else f"void run() {{ {code} }}"
        yield f"struct Snippet{number} : AroundSnippets {{ {member} }};"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n".join(as_cpp()) + "\n")
