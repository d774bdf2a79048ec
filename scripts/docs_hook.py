"""Lets MkDocs build pages whose links are written for the repository.

The README becomes the home page. Each file or folder outside `docs/` that a page links to becomes
a page under `source/`. A link to a missing file is left alone, so that MkDocs reports it.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
LANGUAGES = {".py": "python", ".cpp": "cpp", ".hpp": "cpp", ".sbatch": "bash", ".yaml": "yaml"}

_origins: dict[str, Path] = {}  # For each page, the file or folder that it shows.


def _site_path(path: Path) -> str:
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    name = f"source/{path.relative_to(ROOT)}"
    if path.is_dir():
        return f"{name}/files.md"
    return name if path.suffix == ".md" else f"{name}.md"


def _target(origin: Path, link: str) -> Path | None:
    path = ((origin if origin.is_dir() else origin.parent) / link).resolve()
    return path if path.exists() and path.is_relative_to(ROOT) else None


def _markdown(path: Path) -> str:
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if each.is_file())
        return title + "".join(f"- [`{name}`]({name})\n" for name in names)
    if path.suffix == ".md":
        return path.read_text()
    return f"{title}````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n"


def _has_links(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _origins.clear()
    waiting = [ROOT / "README.md", *DOCS.glob("*.md")]
    while waiting:
        path = waiting.pop()
        name = _site_path(path)
        if name in _origins:
            continue
        _origins[name] = path
        text = _markdown(path)
        if not path.is_relative_to(DOCS):
            files.append(File.generated(config, name, content=text))
        if _has_links(path):
            targets = (_target(path, link) for link in LINK.findall(text))
            waiting += [each for each in targets if each and not each.is_relative_to(DOCS)]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    origin = _origins[page.file.src_uri]
    if not _has_links(origin):
        page.meta["search"] = {"exclude": True}
        return markdown

    def relink(link: re.Match[str]) -> str:
        target = _target(origin, link[0])
        if target is None:
            return link[0]
        return os.path.relpath(_site_path(target), Path(page.file.src_uri).parent)

    return LINK.sub(relink, markdown)
