"""What can be read with no Python running: a reopened notebook, and the static site."""

import re

import altair as alt
import ipywidgets
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

from vklab.cli import main
from vklab.ui import Panel, site, stills
from vklab.ui.playground import recording, texts
from vklab.ui.playground.settings import PLAN, Cell

CELLS = [
    "import time, ipywidgets, vklab\nfrom vklab.ui import Panel, PasteBox, Playground, charts\n"
    "table = vklab.load_recording('data/h100-router_times.csv')",
    "Panel(lambda log: [charts.curves(table, log_y=log)], log=ipywidgets.Checkbox())",
    "charts.show(charts.curves(table))",
    "PasteBox()",
    "from vklab.bench.sweep import collect\n_ = collect((time.sleep(1.1) or {} for _ in 'abc'), 3)  # a progress bar",
    "playground = Playground()\nplayground",
]


@pytest.mark.slow
def test_a_reopened_notebook_shows_its_figures_and_no_dead_widget(lab):
    notebook = new_notebook(cells=[*map(new_code_cell, CELLS)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, lab.folder / "saved.ipynb")
    page = lab.run("saved.ipynb")
    lab.wait_until_idle(page)
    expect(page.locator(".jp-OutputArea-output > .vklab-live:visible")).to_have_count(4, timeout=120_000)
    expect(page.locator(".vklab-still:visible")).to_have_count(0)
    page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
    lab.leave(page)

    page = lab.open("saved.ipynb")
    expect(page.get_by_text("Error displaying widget").first).to_be_attached(timeout=120_000)
    assert "widget" not in "".join(page.locator(".jp-OutputArea:visible").all_inner_texts())
    expect(page.locator(".vklab-still:visible")).to_have_count(4)
    pictures = page.locator(".vklab-still img:visible")
    assert [width > 400 for width in pictures.evaluate_all("all => all.map(each => each.naturalWidth)")] == [True] * 2
    lab.leave(page)


def test_a_still_of_a_chart_with_a_control_character_does_not_end_the_process():
    chart = alt.Chart({"values": [{"name": "a\x07b"}]}, title="\x1b").mark_point().encode(x="name:N")
    assert "a\\x07b" in stills._output(chart)["image/svg+xml"]


def test_a_published_panel_says_where_its_controls_stood_and_describes_its_chart(monkeypatch):
    def draw(top_k):
        yield alt.Chart({"values": [{"experts": 8}]}, title="Router time").mark_point().encode(x="experts:Q")

    outputs = []
    monkeypatch.setenv("VKLAB_PUBLISH", "1")
    monkeypatch.setattr(stills, "display", lambda *given, raw: outputs.extend(given))
    Panel(draw, top_k=ipywidgets.Dropdown(options=[4, 8], value=8))._ipython_display_()
    caption, chart = outputs
    assert "top_k: <b>8</b>" in caption["text/html"]
    assert "Router time" in chart["text/plain"] and "experts" in chart["text/plain"]


@pytest.mark.slow
def test_the_site_works_from_its_files_alone(lab, tmp_path):
    folder = tmp_path / "my site"
    assert main(["site", str(folder)]) == 0
    rounds, problems = recording.load(recording.recordings()[recording.H100]).rounds, []
    with lab.browser.new_page(offline=True) as page:  # which cannot reach the lab's server either
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto((folder / "index.html").as_uri())
        expect(page.locator("#chart")).to_contain_text("recorded on NVIDIA H100")
        page.locator("#tokens").press("Home")
        expect(page.locator("#words")).to_contain_text("llama.cpp: bound by the host")
        drawings = {page.inner_html("#chart")}
        for slider, index in {"experts": 0, "top_k": 1, "tokens": 6, "subgroup_size": 2}.items():
            page.locator(f"#{slider}").fill(str(index))
            page.select_option("#axis", slider)
            page.evaluate("drawing")
            drawings.add(page.inner_html("#chart"))
        expected = rounds[Cell("granite-3b", "q8_0", "uniform", 8, 2, 512, 64)].rows[PLAN]
        expect(page.locator(".vklab-rate b")).to_have_text(texts.rate(expected))
        expect(page.locator("#chart")).to_contain_text("64 emulated")
        assert len(drawings) == 5
        expect(page.locator(".vklab-peer")).to_have_text("–llama.cpp: not run")
        page.get_by_label("naive").check()
        expect(page.locator("#words")).to_contain_text("naive: the recording lacks this point")

        page.get_by_role("link", name="00 · Your first kernel").click()
        page.go_back()
        expect(page.locator("#tokens")).to_have_value("6")
        expect(page.locator(".vklab-rate b")).to_have_text(texts.rate(expected))

        page.go_forward()
        for lesson in ("01_router", "02_subgroups_and_gathering", "03_matvec_or_matmat", "04_naive_to_fast"):
            page.locator(f"p > a[href='{lesson}.html']").last.click()
            expect(page.locator("body")).to_contain_text("recorded on NVIDIA H100")
            assert page.evaluate("[...document.images].filter(each => each.naturalWidth).length") >= 3
            alts = page.locator("img").evaluate_all("all => all.map(each => each.alt)")
            assert all(alt.startswith("A chart") and len(alt) > 20 for alt in alts)
            expect(page.locator(".vklab-saved")).to_contain_text("switches")
        page.goto((folder / "08_exercises.html").as_uri())
        expect(page.locator(".input_area .cp", has_text="#version").first).to_be_visible()  # Python has it as a comment
        assert (folder / "lessons" / "router.py").read_bytes() == (lab.folder / "lessons" / "router.py").read_bytes()
    assert problems == []


@pytest.mark.slow
def test_the_site_has_the_course_the_glossary_and_answers_to_unfold_but_no_solutions(lab, tmp_path):
    assert main(["site", str(tmp_path)]) == 0
    for file in tmp_path.glob("*.html"):
        targets = re.findall(r'<a href="(?!https?:)([^"#]+)', file.read_text("utf-8"))
        assert [target for target in targets if not (tmp_path / target).exists()] == [], file.name
    assert not (tmp_path / "solutions").exists()
    with lab.browser.new_page(offline=True) as page:
        page.goto((tmp_path / "index.html").as_uri())
        page.get_by_role("link", name="The course").click()
        page.get_by_role("row", name="to the saw-tooth 15").get_by_role("link").click()
        answer = page.get_by_text("The next power of two is 64")
        expect(answer).to_be_hidden()
        page.get_by_text("Answer", exact=True).first.click()
        expect(answer).to_be_visible()
        page.get_by_role("link", name="glossary", exact=True).click()
        expect(page.get_by_role("cell", name="slot, rank")).to_be_visible()


def test_the_site_replaces_its_own_pages_and_loses_nothing_of_the_users(tmp_path, monkeypatch, capsys):
    def build(text):
        monkeypatch.setattr(site, "pages", lambda: {"index.html": site.MARK + text})
        return main(["site", str(tmp_path)])

    page = tmp_path / "index.html"
    assert build("first") == build("second") == 0
    assert not list(tmp_path.rglob("*.old*")) and "second" in page.read_text()

    edited = page.read_text().replace("second", "second, with a teacher's note")
    page.write_text(edited)
    assert build("third") == 0 and "index.old.html" in capsys.readouterr().out
    assert (tmp_path / "index.old.html").read_text() == edited and "third" in page.read_text()

    page.write_text("mine")
    assert build("fourth") == 2 and "index.html" in capsys.readouterr().err
    assert page.read_text() == "mine"
