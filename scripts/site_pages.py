"""MkDocs hooks: the README as the home page, the changelog, and a page of API reference for each public module."""

import inspect
import re
from pathlib import Path
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import fljax

ROOT = Path(__file__).parents[1]
FROM_ROOT = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}


def public_names(module: ModuleType) -> list[str]:
    """A module's `__all__`, or else the names that it defines."""
    defined = re.findall(r"^(?:def |class |(?=\w+ =))([A-Za-z]\w*)", inspect.getsource(module), re.MULTILINE)
    return [name for name in getattr(module, "__all__", defined) if not inspect.ismodule(getattr(module, name))]


def public_modules() -> list[ModuleType]:
    return [fljax, *filter(inspect.ismodule, (getattr(fljax, name) for name in fljax.__all__))]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page, source in FROM_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / source).read_text("utf-8")))
    for module in public_modules():
        path = module.__name__
        entries = [f"::: {path}.{name}" for name in public_names(module)]
        if module is fljax:
            entries.append("::: fljax.results.predictor.Predictor")  # what `Results.model` returns
        content = "\n\n".join([f"# {path}", inspect.getdoc(module) or "", *entries])
        files.append(File.generated(config, f"api/{path.rpartition('.')[2]}.md", content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """The site holds docs/ alone, so a link to another file of the repository becomes its text."""
    home = page.file.src_uri in FROM_ROOT
    folder = ROOT if home else (ROOT / "docs" / page.file.src_uri).parent

    def relinked(link: re.Match[str]) -> str:
        target = (folder / link[2]).resolve()
        if not target.is_relative_to(ROOT.resolve() / "docs") and target.exists():
            return link[1]
        return link[0].replace("](docs/", "](") if home else link[0]

    return re.sub(r"\[([^\[\]]*)\]\((?!https?:)([^)#]+)[^)]*\)", relinked, markdown)
