"""Every lesson has its question, its comparison with the paper and an exercise, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LESSONS = sorted(ROOT.glob("nbs/[0-9]*/*.ipynb"))


def cells(path):
    return [cell | {"text": "".join(cell["source"])} for cell in json.loads(path.read_bytes())["cells"]]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_lesson_opens_and_ends_as_the_others_do(path):
    own = cells(path)
    assert re.fullmatch(r"\*\*The question\.\*\* .+\?", own[1]["text"])
    assert sum(cell["text"].startswith("## Beside the paper") for cell in own) == 1
    solution, check = own[-2:]
    assert solution["metadata"] == {"jupyter": {"source_hidden": True}}
    assert solution["text"].startswith("#| code-fold: true")
    assert "assert " in check["text"]
    assert path.stat().st_size < 1_000_000


def test_links_lead_to_files():
    pages = {path: path.read_text(encoding="utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
    for path in (*LESSONS, ROOT / "nbs/index.ipynb"):
        pages[path] = "\n".join(cell["text"] for cell in cells(path) if cell["cell_type"] == "markdown")
    links = [(path, link) for path, text in pages.items() for link in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", text)]
    assert len(links) > 100
    assert [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []
