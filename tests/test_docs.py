"""The Python examples of each page run in order, as a reader would type them, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# An example that needs a file, a download or hardware of the reader's own stands under <!-- not run: why -->.
EXAMPLE = re.compile(r"(?<!-->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=str)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    names = {}
    for example in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(example, page.name, "exec"), names)
    assert "vklab" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_published_figures_are_those_of_the_recorded_run():
    script = runpy.run_path(str(ROOT / "scripts/plot_performance.py"))
    results, page = script["read_results"](), (ROOT / "docs/performance.md").read_text("utf-8")
    lines = script["table_lines"](results)
    assert len(lines) == 32 and "\n".join(lines) in page
    logs = np.log(
        results.query("weights != 'f16'").pivot(index=["tokens", "layer"], columns="engine", values="time_us")
    )
    means = np.exp((logs["ggml"] - logs["vklab"]).groupby("tokens").mean())
    headline = f"| speed-up | {' | '.join(f'{mean:.2f}×' for mean in means)} |"
    assert headline in page and headline in (ROOT / "README.md").read_text("utf-8")
