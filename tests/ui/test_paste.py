import pandas as pd
import pytest

from vklab.ui import PasteBox

TABLE = "| model | test | t/s |\n|-|-|-|\n| m | tg128 | 10 ± 1 |\n"
BANNER = "ggml_vulkan: 0 = A (radv) | uma: 0 | matrix cores: {}"
PRODUCT = "MUL_MAT_ID(type_a=q8_0,type_b=f32,n_mats=8,n_used=2,b=1,m=128,n={},k=256): 10 runs - {} us/run\n"


def dots(box):
    return pd.DataFrame(*box.view.spec["datasets"].values())


def test_every_column_that_varies_is_in_the_table_and_tells_the_dots_apart():
    settings = [(backend, fa, ubatch) for backend in ("Vulkan", "ROCm") for fa in (0, 1) for ubatch in (256, 512)]
    lines = [f"| m | {backend} | {fa} | {ubatch} | pp512 | 100.00 ± 1 |" for backend, fa, ubatch in settings]
    box = PasteBox("\n".join(["| model | backend | fa | n_ubatch | test | t/s |", "|-|-|-|-|-|-|", *lines]))
    assert all(f"<th>{name}</th>" in box.summary.value for name in ("backend", "flash_attn", "n_ubatch"))
    assert dots(box)["case"].nunique() == 8
    assert "m, pp512, ROCm, flash_attn=1, n_ubatch=256" in set(dots(box)["case"])
    assert "<td>100 ± 1</td>" in box.summary.value and box.view.spec["encoding"]["x"]["axis"]["format"].endswith("r")


def test_headings_and_the_shapes_of_other_ops_tell_rows_apart():
    assert dots(PasteBox(f"## laptop\n{TABLE}\n## server\n{TABLE}"))["case"].nunique() == 2
    adds = "".join(f"ADD(type=f32,ne=[{n},1,1,1],nr=[1,1,1,1]): 10 runs - 2.00 us/run\n" for n in (64, 4096))
    box = PasteBox(adds)
    assert dots(box)["case"].nunique() == 2 and "4096" in box.summary.value


def test_a_long_paste_is_paired_and_its_pages_hold_every_row():
    before, after = ("".join(PRODUCT.format(n, time) for n in range(first, 101)) for first, time in ((1, 20), (91, 77)))
    box = PasteBox(f"before:\n{before}after:\n{after}")
    sides = dots(box).groupby("case", sort=False)["side"].agg(tuple)
    assert list(sides) == [("before", "after")] * 10 + [("before",)] * 40
    assert box.summary.value.count("<td>77</td>") == 10 and "Rows read: 110" in box.summary.value
    lines = set(dots(box)["line"])
    box.page.label = "61 to 110 of 110"
    assert lines | set(dots(box)["line"]) == set(box.rows["line"])
    assert box.summary.value.count("<td>20</td>") >= 50
    box.text.value = TABLE
    assert list(dots(box)["figure"]) == [10] and box.page.layout.display == "none"


def test_a_paste_is_kept_in_its_file_even_if_it_cannot_be_read(tmp_path):
    path = tmp_path / "pasted.txt"
    box = PasteBox(TABLE, path)
    assert not path.exists()
    for text in (PRODUCT.format(1, 20), "no results ± here", ""):
        box.text.value = text
        assert PasteBox(TABLE, path).text.value == text


def test_a_paste_that_cannot_be_kept_says_so_and_is_still_shown(tmp_path):
    box = PasteBox(path=tmp_path / "no folder" / "pasted.txt")
    box.text.value = TABLE
    assert "no folder" in box.summary.value and list(dots(box)["figure"]) == [10]


def test_lines_that_were_passed_over_are_named(recwarn):
    box = PasteBox(PRODUCT.format(1, 20) + "\n| <b>fruit | price |\n|-|-|\n| fig | 2 |")
    assert "passed over line 3" in box.summary.value and "<b>" not in box.summary.value and not recwarn


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        (BANNER.format("KHR_coopmat"), BANNER.format("none"), "KHR_coopmat"),
        ("llama-bench -m a.gguf", "GGML_VK_DISABLE_FUSION=1 llama-bench -m a.gguf", "GGML_VK_DISABLE_FUSION=1"),
        ("Device 0: A, gfx1100, Wave Size: 32", "Device 0: A, gfx1100, Wave Size: 64", "Wave Size: 64"),
    ],
)
def test_a_banner_or_a_variable_that_differs_is_in_the_table_and_the_chart(first, second, difference):
    box = PasteBox(f"{first}\n{TABLE}\n{second}\n{TABLE}")
    assert box.summary.value.count(difference) == 1
    assert sorted(difference in case for case in dots(box)["case"]) == [False, True]


def test_features_that_all_banners_share_are_not_shown():
    box = PasteBox(f"{BANNER.format('none')}\n{TABLE}\nElsewhere:\n{TABLE}")
    assert "<th>device</th>" in box.summary.value and "matrix_cores" not in box.summary.value


def test_the_box_follows_its_text():
    box = PasteBox("| model | test | t/s |\n|-|-|-|\n| <b>m</b> | tg128 | 10 ± 1 |")
    assert list(box.rows.tokens_per_s) == [10] and "<b>" not in box.summary.value
    assert list(dots(box)["figure"]) == [10]
    box.text.value += "\n| m | tg64 |"
    assert "line 4" in box.summary.value
    box.text.value = __file__
    assert "pasted text" in box.summary.value
    box.text.value = ""
    assert not box.summary.value
