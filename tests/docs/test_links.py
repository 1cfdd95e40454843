"""Links between pages, and mentions of pages in the code, lead to something that exists."""

import itertools
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

from tests.docs.pages import ROOT, tokens

FOLDERS = ("docs", "benchmarks", "examples", "instances", "scripts", "tuner")
PAGES = [*ROOT.glob("*.md"), *(page for name in FOLDERS for page in (ROOT / name).rglob("*.md"))]


def links(page):
    for block in tokens(page):
        for token in block.children or ():
            if target := token.attrGet("href") or token.attrGet("src"):
                yield target


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    found, uses = set(), Counter()
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            title = "".join(token.content for token in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{anchor}-{uses[anchor]}" if uses[anchor] else anchor)
            uses[anchor] += 1
    return found


def broken_links(page):
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists():
            yield f"{link}: no such file"
        elif url.fragment and target.suffix == ".md" and url.fragment not in anchors(target):
            yield f"{link}: no such heading"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [f"{p.relative_to(ROOT)}: {fault}" for p in PAGES for fault in broken_links(p)]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_code_mentions_exists():
    missing = []
    for file in (file for name in FOLDERS for file in (ROOT / name).rglob("*")):
        if file.is_file() and file.suffix not in (".md", ".pyc", ".gz"):
            text = file.read_text(encoding="utf-8", errors="replace")
            for page in re.findall(r"(?<![\w/])(?:docs|benchmarks)/[\w/-]+\.md", text):
                if not (ROOT / page).exists():
                    missing.append(f"{file.relative_to(ROOT)}: {page}")
    assert not missing, "\n".join(missing)


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# AMD's `torch.compile`\n# Twice\n# Twice\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[a](#top) [b](other.md#amds-torchcompile) [c](other.md#twice-1) `[d](code.md)`\n\n"
        "| x |\n|---|\n| [e](gone.md) [f](other.md#top) [g](https://example.org/page.md) |\n"
    )
    assert list(broken_links(page)) == ["gone.md: no such file", "other.md#top: no such heading"]
