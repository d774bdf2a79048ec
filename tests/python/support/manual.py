"""The code blocks of the README and the docs, for the tests that run them."""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import ROOT

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
_FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: str
    line: int  # Of its opening fence.
    language: str
    code: str

    def execute(self, names):
        """A traceback shows the page's own lines."""
        exec(compile("\n" * self.line + self.code, ROOT / self.page, "exec"), names)


def blocks(page, language=None):
    text = (ROOT / page).read_text()
    assert not re.search("```|~~~", _FENCED.sub("", text)), f"{page} has a stray fence"
    found = [
        Block(page, text.count("\n", 0, each.start()) + 1, each[2], textwrap.dedent(each[3]))
        for each in _FENCED.finditer(text)
    ]
    return [block for block in found if language in (None, block.language)]


def shell(code, folder, **settings):
    """Runs commands in `folder`, which is their home too, and returns what they printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    user_base = os.environ.get("PYTHONUSERBASE", Path.home() / ".local")  # torch may be there.
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", code],
        cwd=folder,
        env={**os.environ, "PATH": path, "HOME": folder, "PYTHONUSERBASE": user_base, **settings},
        capture_output=True,
        text=True,
    )
    # A block may go on past a finding, with `||`, but not past an error.
    assert done.returncode == 0 and "waypost: error" not in done.stderr, (
        f"{code}\n{done.stdout}{done.stderr}"
    )
    return done.stdout
