import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import write_api

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch, extra):
    text = page.read_text(encoding="utf-8")
    for library in re.findall(
        r"^from .*(stable_baselines3|minari|torchrl|rsl_rl)\b.* import", text, re.MULTILINE
    ):
        extra(library)
    for library in re.findall(r"^import (torch|jax)$", text, re.MULTILINE):
        extra(library)
    for library in ["av", "pyarrow"] * ("rm.datasets.save(" in text):
        extra(library)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    source = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    if "shared=True" in source and sys.platform != "linux":
        pytest.skip("sharing needs Linux")
    if "__main__" in source:  # the processes that it starts must be able to import it
        Path("page.py").write_text(source, encoding="utf-8")
        subprocess.run([sys.executable, "-W", "error", "page.py"], check=True, timeout=300)
    else:
        exec(source, {})
    for target, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_follows_the_docstrings(extra):
    for library in ["stable_baselines3", "minari", "ray", "torchrl", "rsl_rl"]:
        extra(library)
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == write_api.page(), "run `make api`"
