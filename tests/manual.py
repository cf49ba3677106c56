"""The pages of the manual, and their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def read_properties(name):
    lines = (ROOT / "conf" / f"{name}.properties").read_text().splitlines()
    return dict(line.split(None, 1) for line in lines if line and not line.startswith("#"))
