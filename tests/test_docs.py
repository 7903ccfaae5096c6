import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch, extra):
    text = page.read_text(encoding="utf-8")
    if "stable_baselines3" in text:
        extra("stable_baselines3")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for target in re.findall(r"\]\(([\w/.]+)[#)]", text):
        assert (page.parent / target).exists(), target
