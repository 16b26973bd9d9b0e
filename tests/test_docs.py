"""The manual's code runs, prints what the manual says, and its links lead somewhere.

A page's `python` blocks run in order, in one namespace and an empty folder. An `output` block's lines must be among
those that the block before it printed, in order. A block below the line `<!-- not run: the reason -->` is only parsed.
"""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"^(?P<skipped> *<!-- not run: .+ -->\n)?(?P<indent> *)```(?P<kind>\w*).*\n(?P<text>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)
_LINK = re.compile(r"\]\(([^)\s]+)\)|\b(?:src|href)=\"([^\"]+)\"")


def run_page(page, printed):
    text, module, lines = page.read_text(), ModuleType(f"page_{page.stem}"), []
    sys.modules[module.__name__] = module  # dataclasses look for it
    for block in _BLOCK.finditer(text):
        body = textwrap.dedent(block["text"])
        if block["kind"] == "python":
            # With the page's own line numbers, so that errors show the right place and text.
            code = compile("\n" * text.count("\n", 0, block.start("text")) + body, str(page), "exec")
            if not block["skipped"]:
                exec(code, vars(module))
                lines = [line.strip() for line in printed().splitlines()]
        elif block["kind"] == "output":
            rest = iter(lines)
            for line in map(str.strip, body.splitlines()):
                assert line == "..." or line in rest, f"{page.name} shows {line!r}, but printed:\n" + "\n".join(lines)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", _BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", _BLOCK.sub("", page.read_text()))
    for link in map("".join, _LINK.findall(prose)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if ":" not in path and (not target.exists() or (anchor and anchor not in anchors(target))):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page(page, lambda: capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert list(broken_links(page)) == []


def test_the_checks_see_faults(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `wg.kernel`, twice\n[a](#a-wgkernel-twice) [b](page.md#lost) [c](lost.md) [d](https://example.com)\n"
        "<!-- not run: a fragment -->\n```python\nundefined\n```\n"
        "- An item:\n  ```python\n  x = 1\n  ```\n```python\nprint(x)\n```\n```output\n2\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#lost", "lost.md"]
    with pytest.raises(AssertionError, match="shows '2', but printed:\n *1"):
        run_page(page, lambda: capsys.readouterr().out)
