"""The pages of the manual, taken apart."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^ *(```+|~~~+)(?P<kind>.*?)\n(?P<text>.*?)^ *\1$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    kind: str
    text: str
    #: The number of its first line in the page.
    line: int


def blocks(page):
    return [Block(x["kind"], x["text"], page.count("\n", 0, x.start("text")) + 1) for x in _BLOCK.finditer(page)]


def prose(page):
    return _BLOCK.sub("", page)


def spans(text):
    """What is in backticks."""
    return re.findall(r"`([^`\n]+)`", prose(text))


def rows(text):
    """Each row of each table, as a dict by the headings of its columns."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", prose(text), re.MULTILINE):
        headings, _, *others = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
        found += [dict(zip(headings, cells)) for cells in others]
    return found


def sections(page):
    """The text under each heading, with its subsections, by the anchor that links to it."""
    text, found = prose(page), {}
    for heading in re.finditer(r"^(#+) (.*)", text, re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading[2].lower()).replace(" ", "-")
        found[anchor] = re.split(rf"\n#{{1,{len(heading[1])}}} ", text[heading.end() :])[0] + "\n"
    return found


def links(text):
    """Those within the repository, each as a path and an anchor. Either may be empty."""
    return re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]+`", "", prose(text)))
