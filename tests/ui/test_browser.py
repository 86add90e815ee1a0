from playwright.sync_api import expect

expect.set_options(timeout=90_000)
CHARTS = ("throughput", "load", "stages", "errors")


def test_each_slider_changes_the_charts(lab):
    page = lab.run("00_playground.ipynb")
    throughput, load, stages, errors = (page.locator(f".vklab-{name} svg") for name in CHARTS)
    expect(errors).to_contain_text("pass")
    expect(page.locator(".vklab-note")).to_contain_text("32 experts, top 8")
    marked_point = throughput.locator('[aria-label^="your setting"]')

    def move(label, share):
        before = marked_point.get_attribute("aria-label")
        value = lab.drag(page, label, share)
        expect(marked_point).not_to_have_attribute("aria-label", before)
        return value

    experts = move("experts", 0.3)
    expect(load).to_contain_text(f"of {experts} experts are read")
    assert experts == "16"

    assert move("batch", 0) == "1"
    expect(stages).to_contain_text("Time per stage at batch 1")
    expect(load).to_contain_text("8 of 16 experts are read")

    page.get_by_role("button", name="Pin curves").click()
    expect(throughput).to_contain_text("pinned: 16 experts, top 8")

    assert move("top k", 0) == "1"
    expect(load).to_contain_text("1 of 16 experts are read")

    size, mode = move("subgroup", 1).split()
    assert size == "128"
    expect(errors).to_contain_text(f"{mode} subgroups" if mode != "native" else "pass")
    expect(page.locator(".vklab-note")).to_contain_text(f"subgroup 128 {mode}")
    expect(page.locator(".vklab-headline")).to_contain_text("pass")

    assert page.locator(".vklab-problem").count() == 0
    assert page.locator(".vklab-playground").bounding_box()["height"] < 800
    assert lab.problems == []
