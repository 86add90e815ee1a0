"""llama-bench's output as the sides of `compare`. The figures are made up."""

import json

import pytest

import vklab


def table(*rows, **shared):
    """Markdown from dicts of columns. `shared` ones are in every row."""
    filled = [{"model": "m Q8_0", "backend": "Vulkan"} | shared | {"test": "tg128"} | row for row in rows]
    titles = [title for title in filled[0] if title != "speed"]
    lines = [[*titles, "t/s"], ["---"] * (len(titles) + 1)]
    for row in filled:
        speed = row["speed"] if isinstance(row["speed"], str) else f"{row['speed']:.2f} ± 1.00"
        lines.append([*(str(row[title]) for title in titles), speed])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def speed(value, **columns):
    return table({"speed": value} | columns)


def pairs(*sides):
    """The speeds of the rows that have both."""
    rows = vklab.compare(*sides).table[["before_tokens_per_s", "after_tokens_per_s"]].dropna()
    return [tuple(row) for row in rows.round().to_numpy()]


def banner(device, matrix_cores="none"):
    return f"ggml_vulkan: 0 = {device} (radv) | uma: 0 | matrix cores: {matrix_cores}\n"


BEFORE = table(
    {"fa": 0, "test": "pp512", "speed": "1000 ± 300"},
    {"fa": 0, "speed": 100},
    {"fa": 1, "speed": 200},
    {"fa": 1, "test": "pp512", "speed": 9},
)
AFTER = table({"fa": 1, "speed": 201}, {"fa": 0, "speed": 120}, {"fa": 0, "test": "pp512", "speed": "1100 ± 300"})


def test_tables_pair_up_by_test_and_setting_in_any_form(tmp_path):
    file = tmp_path / "before.md"
    file.write_text(BEFORE, encoding="utf-8")
    forms = [
        (BEFORE, AFTER),
        (file, vklab.read_bench(AFTER)),
        (f"PR:\n\n{AFTER}\nmaster:\n\n{BEFORE}",),
        (f"Patched:\n\n{AFTER}\nUnpatched:\n\n{BEFORE}",),
        (f"{BEFORE}\n{AFTER.replace('Vulkan', 'ROCm')}",),
    ]
    for sides in forms:
        outcome = vklab.compare(*sides)
        assert list(outcome.table["verdict"]) == ["within noise", "faster", "within noise", "missing"]
        assert "| m Q8_0 flash_attn=0 | tg128 | 100.0 | 120.0 | 1.20× |" in outcome.markdown
        assert "default of 5 repeats" in outcome.markdown and "before (t/s)" in outcome.markdown
    assert '"verdict": "inconclusive"' in outcome.chart().to_json()
    assert outcome.markdown.count("| inconclusive") == outcome.markdown.count("| within noise") == 1


def test_welchs_interval_worked_by_hand():
    command = "llama-bench -m a.gguf -r 6\n"  # with equal noise, 10 degrees of freedom, for which t is 3.169
    (row,) = vklab.compare(command + speed("100 ± 3"), command + speed("200 ± 6")).table.itertuples()
    assert row.speedup_high == pytest.approx(2 * 2.718282 ** (3.169 * 0.03 / 3**0.5), rel=1e-4)


@pytest.mark.parametrize(
    ("title", "other", "default"),
    [
        ("n_ubatch", 128, 512),
        ("n_batch", 256, 2048),
        ("n_cpu_moe", 12, 0),
        ("type_k", "q8_0", "f16"),
        ("sm", "row", "layer"),
        ("mmap", 0, 1),
        ("ot", "(up|down)=CPU", "none"),
    ],
)
def test_a_column_that_is_left_out_has_llama_benchs_default(title, other, default):
    swept = table({title: other, "speed": 60}, {title: default, "speed": 110})
    assert pairs(speed(100), swept) == [(100, 110)]
    assert pairs(swept, speed(100)) == [(110, 100)]
    assert pairs(speed(100) + "\n" + speed(50, **{title: other}), swept) == [(100, 110), (50, 60)]


def test_flash_attention_has_a_default_only_where_the_build_says_which():
    swept = table({"fa": 1, "speed": 150}, {"fa": 0, "speed": 110})
    assert pairs(speed(100) + "\nbuild: abc123 (7000)\n", swept) == [(100, 110)]
    with pytest.raises(ValueError, match=r"flash_attn .*not given"):
        vklab.compare(speed(100), swept)


@pytest.mark.parametrize(
    "run",
    [
        lambda which, value: f"## Card {which}\n\n{speed(value)}\n",
        lambda which, value: f"<details><summary>Card {which}</summary>\n\n{speed(value)}</details>\n",
        lambda which, value: banner(f"Card {which}") + speed(value),
        lambda which, value: banner("Card", f"kind{which}") + speed(value),
        lambda which, value: f"Device 0: Card, gfx110{which}, VMM: no\n{speed(value)}",
        lambda which, value: f"GGML_VK_VISIBLE_DEVICES={which} llama-bench -m a.gguf\n{speed(value)}",
        lambda which, value: speed(value, size=f"{which}.25 GiB"),
        lambda which, value: speed(value, threads=which),
        lambda which, value: speed(value, cooler=f"fan {which}"),
        lambda which, value: f"{speed(value)}\nbuild: abc{which} (700{which})\n",
    ],
    ids=["heading", "summary", "device", "features", "banner", "variable", "size", "threads", "own column", "build"],
)
def test_whatever_tells_two_runs_apart_pairs_them(run):
    both = run(1, 400) + run(2, 100)
    assert pairs(both, run(2, 110)) == [(100, 110)]
    assert pairs(both, run(2, 110) + run(1, 440)) == [(400, 440), (100, 110)]
    with pytest.raises(ValueError, match=r"no row.*common"):
        vklab.compare(both, run(3, 110))


def test_a_heading_may_name_both_card_and_side():
    runs = {"A, before": 400, "B, before": 100, "B, after": 110, "A, after": 440}
    text = "".join(f"### {heading}\n{speed(value)}\n" for heading, value in runs.items())
    assert pairs(text) == [(400, 440), (100, 110)]
    assert "| m Q8_0 heading=A |" in vklab.compare(text).markdown


def test_every_setting_counts_even_where_another_tells_the_rows_apart():
    before = table({"n_ubatch": 128, "fa": 0, "speed": 50}, {"n_ubatch": 512, "fa": 1, "speed": 100})
    after = table({"n_ubatch": 128, "fa": 1, "speed": 70}, {"n_ubatch": 512, "fa": 1, "speed": 110})
    assert pairs(before, after) == [(100, 110)]
    two_cards = banner("A") + speed(900, test="pp512") + banner("B") + speed(100)
    assert pairs(two_cards, banner("B") + speed(300, test="pp512") + speed(110)) == [(100, 110)]


def test_json_pairs_with_markdown():
    record = {"model_type": "m Q8_0", "n_ubatch": 512, "n_prompt": 0, "n_gen": 128, "stddev_ts": 1.0}
    sizes = {int(2.251 * 2**30): 90, int(1.249 * 2**30): 110}
    after = "".join(json.dumps(record | {"model_size": size, "avg_ts": value}) + "\n" for size, value in sizes.items())
    assert pairs(speed(100, size="1.25 GiB"), after) == [(100, 110)]


def test_rows_that_differ_for_no_stated_reason_are_refused():
    with pytest.raises(ValueError, match=r"before is ambiguous.*tg128 on lines 3, 6"):
        vklab.compare(speed(400) + speed(100), speed(110) + speed(440))


def test_repeats_that_agree_pair_up():
    assert pairs(speed(100) + speed(101), speed(121) + speed(120)) == [(100, 121), (101, 120)]


@pytest.mark.parametrize("titles", ["before | after", "t/s master | t/s my-branch", "t/s old | t/s new"])
def test_sides_in_one_line_are_a_pair(titles):
    text = f"| test | {titles} |\n| tg8 | 400 ± 1 | 440 ± 1 |\n| tg8 | 100 ± 1 | 110 ± 1 |\n"
    assert pairs(text) == [(400, 440), (100, 110)]


@pytest.mark.parametrize("titles", ["after | before", "t/s PR 123 | t/s b7000", "t/s my-branch | t/s master"])
def test_sides_are_known_by_their_names(titles):
    assert pairs(f"| test | {titles} |\n| tg8 | 110 ± 1 | 100 ± 1 |\n") == [(100, 110)]


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        (speed(100, fa=0), speed(200, fa=1), ["flash_attn=0", "flash_attn=1"]),
        (speed(100), speed(200, n_ubatch=64), ["n_ubatch=512", "n_ubatch=64"]),
        (speed(100), speed(200, fa=1), ["", "flash_attn=1"]),
        (speed(100, size="1.25 GiB"), speed(200, size="0.75 GiB"), ["1.25 GiB", "768.00 MiB"]),
        ("## Card A\n" + speed(100), "## Card B\n" + speed(200), ["Card A", "Card B"]),
        (banner("A") + speed(100), banner("A", "KHR") + speed(200), ["matrix_cores=none", "matrix_cores=KHR"]),
    ],
)
def test_a_setting_that_differs_between_the_sides_is_in_the_banner(before, after, shown):
    lines = vklab.compare(before, after).markdown.splitlines()
    for role, setting in zip(("before", "after"), shown, strict=True):
        assert setting in next(line for line in lines if line.startswith(f"- **{role}**"))


def test_a_setting_that_differs_from_row_to_row_is_in_a_note():
    before = table({"model": "a", "n_cpu_moe": 10, "speed": 50}, {"model": "b", "n_cpu_moe": 20, "speed": 30})
    after = table({"model": "a", "n_cpu_moe": 8, "speed": 60}, {"model": "b", "n_cpu_moe": 16, "speed": 40})
    assert "Note 2, before: n_cpu_moe=20; after: n_cpu_moe=16" in vklab.compare(before, after).markdown


def test_speeds_without_a_deviation_get_no_verdict():
    outcome = vklab.compare(speed("100 ± 0.00"), speed("200 ± 0.00"))
    assert list(outcome.table["verdict"]) == ["not comparable"] and outcome.table["speedup"].isna().all()


@pytest.mark.parametrize(
    ("sides", "options", "message"),
    [
        ((BEFORE,), {}, "exactly two sides"),
        (("vklab",), {}, "after is missing"),
        ((BEFORE, speed(1, test="tg64")), {}, r"no row.*common"),
        ((BEFORE, AFTER), {"op": "layer"}, r"^op .*live sides"),
        ((f"before:\n{BEFORE}after:\n{AFTER}", AFTER), {}, "several sides"),
        ((BEFORE, "ADD: 4 x 2 us = 8 us\n"), {}, r"paste .*no table.*llama-bench"),
    ],
)
def test_what_cannot_be_compared_is_refused(sides, options, message):
    with pytest.raises(ValueError, match=message):
        vklab.compare(*sides, **options)
