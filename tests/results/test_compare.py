import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vklab
from vklab.bench.measure import Bench
from vklab.bench.sizes import default_cases
from vklab.comparing import ROUNDS
from vklab.gpu.capabilities import Capabilities
from vklab.results.intervals import paired_speedup, student_quantile

TINY = vklab.MoESpec(4, 2, 32, 32, "q8_0", name="tiny")
ROW = dict(model="m", weights="f16", experts=4, top_k=2, d_model=32, d_ff=32, tokens=1, routing="uniform", op="layer")
ROW |= dict(engine="vklab", status="ok", time_us=100.0, spread=0.01, device="GPU", driver="1.0")
ROW |= dict(method="median of device timestamps, cold cache, 32 per submission")


def saved(*changes):
    return pd.DataFrame([ROW | change for change in changes])


@pytest.mark.parametrize(("coverage", "degrees", "t"), [(0.95, 1, 12.706), (0.99, 2, 9.925), (0.999, 11, 4.437)])
def test_students_t_matches_the_tables(coverage, degrees, t):
    assert student_quantile(coverage, degrees) == pytest.approx(t, abs=1e-3)


def test_an_interval_worked_by_hand():
    row = paired_speedup(np.exp([1.1, 1.0, 0.9]), np.exp([0, 0, 0]), rows=1)
    radius = 9.925 * 0.1 / 3**0.5
    assert [row.speedup_low, row.speedup, row.speedup_high] == pytest.approx(
        np.exp([1 - radius, 1, 1 + radius]), rel=1e-4
    )


NOISES = {
    "normal": lambda rng, shape: rng.normal(0, 0.3, shape),
    "stalls": lambda rng, shape: rng.normal(0, 0.02, shape) + (rng.random(shape) < 0.2) * rng.exponential(1, shape),
    "drift": lambda rng, shape: rng.normal(0, 0.1, shape) + np.linspace(0, 1, shape[-1]),
    "going first pays": lambda rng, shape: rng.normal(0, 0.1, shape) + np.tile([[0, 0.2], [0.2, 0]], ROUNDS // 2),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_equal_sides_rarely_raise_an_alarm_in_a_whole_table(noise):
    tables = np.exp(noise(np.random.default_rng(0), (200, 8, 2, ROUNDS)))
    alarms = sum(any(paired_speedup(*row, rows=8).verdict != "within noise" for row in table) for table in tables)
    assert alarms <= 6  # 2 are expected at most; without allowing for the eight rows, 15 would be


@pytest.mark.parametrize(("speedup", "verdict"), [(1.1, "faster"), (1 / 1.1, "slower"), (1.015, "within noise")])
def test_a_real_difference_is_found_through_drift(speedup, verdict):
    rng = np.random.default_rng(1)
    for before, after in np.exp(rng.normal(0, 0.01, (50, 2, ROUNDS)) + np.linspace(0, 1, ROUNDS)):
        assert paired_speedup(before * speedup, after, rows=12).verdict == verdict


@pytest.fixture
def script(monkeypatch):
    """Replace the timing by a function of a point and the number of the call. Returns the calls."""

    def install(outcome):
        calls = []

        def measure(bench, points):
            calls.append([(getattr(point.policy.variant, "name", None), point.tokens) for point in points])
            return [
                bench.row_for(point).with_columns({"status": "ok"} | outcome(point, len(calls))) for point in points
            ]

        monkeypatch.setattr(Bench, "measure", measure)
        return calls

    return install


def test_sides_and_batches_take_turns(device, script):
    calls = script(
        lambda point, call: {"time_us": point.tokens * (30.0 if point.policy.variant.name == "naive" else 20.0)}
    )
    outcome = vklab.compare("naive", "matvec", TINY, [1, 2], rounds=3, device=device)
    assert [call[0] for call in calls] == [(name, tokens) for name in ("naive", "matvec", "naive") for tokens in (1, 2)]
    assert "| tiny | q8_0 | 2 | 60.0 | 40.0 | 1.50× | 1.50 – 1.50 | **faster** |" in outcome.markdown
    assert f"- **device**: {device.capabilities.label}" in str(outcome)


def test_a_side_that_is_wrong_once_has_no_time(device, script):
    wrong = {"status": "wrong", "reason": "a row is off"}
    script(lambda point, call: wrong if (call, point.policy.variant.name) == (3, "matvec") else {"time_us": 5.0})
    outcome = vklab.compare("naive", "matvec", TINY, [1, 2], device=device)
    assert list(outcome.table.verdict) == ["wrong", "within noise"]
    assert "| 1 | 5.00 |  |  |  | **wrong** (note 1) |" in outcome.markdown
    assert "Note 1, after: a row is off" in outcome.markdown
    (data,) = [rows for rows in outcome.chart().to_dict()["datasets"].values() if len(rows) == 2]
    assert [(row["verdict"], row["speedup"]) for row in data] == [("wrong", None), ("within noise", 1)]


def test_each_sides_worst_error_is_shown(device, script):
    errors = {"naive": 1e-6, "matvec": 2e-3}
    script(lambda point, call: {"time_us": 5.0, "error": errors[point.policy.variant.name] * (4 if call == 2 else 1)})
    outcome = vklab.compare("naive", "matvec", TINY, 1, rounds=3, device=device)
    assert [outcome.table.before_error[0], outcome.table.after_error[0]] == [4e-6, 8e-3]
    assert "| error before | error after |" in outcome.markdown and "| 4.0e-06 | 8.0e-03 |" in outcome.markdown


@pytest.mark.parametrize("sides", [("naive", "matvec"), ("matvec", "naive")])
def test_a_side_that_is_below_the_floor_once_gets_no_verdict(device, script, sides):
    def outcome(point, call):
        if point.policy.variant.name == "naive":
            return {"time_us": 30.0, "over_floor": 3.0}
        return {"time_us": 10.0, "over_floor": 0.5 if call == 2 else 1.0}

    script(outcome)
    (row,) = vklab.compare(*sides, TINY, 1, rounds=3, device=device).table.itertuples()
    assert row.verdict == "not comparable" and "below the floor" in row.reason and np.isnan(row.speedup)


def test_an_interrupt_keeps_the_models_that_are_done(device, script):
    def outcome(point, call):
        if point.spec != TINY:
            raise KeyboardInterrupt
        return {"time_us": 5.0}

    script(outcome)
    with pytest.warns(UserWarning, match="first 1 of 2"):
        assert list(vklab.compare("fused", "chain", [TINY, "granite-1b"], 1, device=device).table.model) == ["tiny"]


@pytest.mark.slow
def test_two_variants_really_run(device):
    (row,) = vklab.compare("naive", "vklab", TINY, 2, rounds=3, device=device).table.itertuples()
    assert row.speedup_low <= row.speedup == pytest.approx(row.before_us / row.after_us) and not row.reason


@pytest.fixture
def builds(tmp_path):
    """A working folder of ggml's libraries, and one whose backend is cut short, which kills whoever loads it."""
    try:
        base, vulkan = vklab.Ggml().libraries()
    except vklab.Unsupported as error:
        pytest.skip(str(error))
    (tmp_path / base.name).symlink_to(base)
    with vulkan.open("rb") as file:
        (tmp_path / vulkan.name).write_bytes(file.read(8192))
    return base.parent, tmp_path


def test_a_build_that_crashes_becomes_a_row(device, builds):
    (row,) = vklab.compare("naive", builds[1], TINY, 1, device=device).table.itertuples()
    assert row.verdict == "failed" and re.match(r"after: .*process died", row.reason)
    assert row.before_us > 0 and np.isnan([row.after_us, row.speedup]).all()


def test_a_build_that_is_wrong_becomes_a_row(device, builds, monkeypatch):
    proxies = []

    def spoil_the_second(proxy):
        proxies.append(proxy)
        output = proxy.__getattr__("read")()
        return replace(output, values=output.values * (1 if proxy is proxies[0] else 1.5))

    monkeypatch.setattr("vklab.bench.child.Proxy.read", spoil_the_second, raising=False)
    (row,) = vklab.compare(builds[0], builds[0], TINY, 1, device=device).table.itertuples()
    assert row.verdict == "wrong" and row.reason.startswith("after: ") and row.before_build.startswith("ggml ")
    assert row.before_us > 0 and np.isnan([row.after_us, row.speedup]).all()


def test_defaults_suit_the_device():
    def models(**device):
        return [spec.name for spec in default_cases(Capabilities("d", **device), "compare")[0]]

    assert models(kind="cpu") == ["small"] and models(kind="integrated") == ["granite-1b"]
    assert models(memory_bytes=4 * 2**30) == ["granite-3b"]
    assert models(memory_bytes=24 * 2**30) == ["granite-3b", "qwen3-30b", "gpt-oss-20b"]


def test_saved_rows_pair_up_by_shape():
    before = saved(*({"tokens": tokens, "variant": "naive"} for tokens in range(1, 8)))
    after = saved(
        {"tokens": 8},
        {"tokens": 6, "method": "best wall time, cold cache, 32 per submission"},
        {"tokens": 5, "status": "wrong", "time_us": 1.0},
        {"tokens": 4, "time_us": 50.0, "spread": 0.9, "samples": 10_000},
        {"tokens": 3, "time_us": 97.0},
        {"tokens": 2, "time_us": 200.0, "method": "median of device timestamps, cold cache, 7 per submission"},
        {"tokens": 1, "time_us": 50.0, "variant": "matvec"},
    )
    table = vklab.compare(before, after).table
    assert list(table.tokens) == [1, 2, 3, 4, 5, 6, 7, 8] and list(table.speedup[:2]) == [2, 0.5]
    assert list(table.verdict[:4]) == ["faster", "slower", "within noise", "within noise"]
    assert list(table.verdict[4:]) == ["wrong", "not comparable", "missing", "missing"]
    assert table.speedup[4:].isna().all() and np.isnan(table.after_us[4])


def test_saved_rivals_and_repeats_stay_apart():
    rows = [{"variant": "naive"}, {"variant": "matvec", "time_us": 10.0}, {"variant": "matvec", "time_us": 10.1}]
    before = saved(*rows, {"engine": "ggml", "variant": "merged gate and up"})
    outcome = vklab.compare(before, saved({"engine": "ggml", "variant": "separate gate and up"}, *rows))
    assert list(outcome.table.speedup) == [1] * 4 and set(outcome.table.verdict) == {"within noise"}
    assert "| m engine=vklab variant=matvec (2) |" in outcome.markdown and "| m engine=ggml |" in outcome.markdown
    assert re.search("layout.*merged gate and up.*separate gate and up", outcome.markdown)


def test_saved_rows_that_differ_for_no_stated_reason_are_refused():
    slow, fast = {"time_us": 400.0}, {"time_us": 100.0}
    with pytest.raises(ValueError, match="before is ambiguous"):
        vklab.compare(saved(slow, fast), saved(fast, slow))
    with pytest.raises(ValueError, match="after is ambiguous"):
        vklab.compare(saved(fast), saved(fast, {"status": "wrong"}))


@pytest.mark.parametrize(
    ("name", "values"),
    [("seed", [1, 0]), ("gating", ["sigmoid", "softmax"]), ("timed_cache", ["warm", "cold"]), ("layer", [3, 20])],
)
def test_saved_rows_pair_up_by_any_setting_and_by_ones_own_columns(name, values):
    slow, fast = {name: values[0], "time_us": 400.0}, {name: values[1], "time_us": 100.0}
    table = vklab.compare(saved(slow, fast), saved(fast, slow)).table
    assert list(table.before_us) == list(table.after_us) == [400, 100]


def test_saved_sides_name_their_variants_settings_and_errors():
    before = saved({"variant": "naive", "router": "chain", "error": 1e-6})
    after = saved({"variant": "tiled_int8", "router": "fused", "error": 8e-3, "seed": 7})
    lines = vklab.compare(before, after).markdown.splitlines()
    assert "- **before**: a table; variant naive; router chain; seed=0" in lines
    assert "- **after**: a table; variant tiled_int8; router fused; seed=7" in lines
    assert any(line.endswith("| 1.0e-06 | 8.0e-03 |") for line in lines)


@pytest.mark.parametrize(("cache", "verdict"), [("cold", "not comparable"), ("warm", "faster")])
def test_a_saved_time_below_the_floor_is_faster_only_from_a_warm_cache(cache, verdict):
    before = saved({"over_floor": 2.0, "timed_cache": cache})
    after = saved({"time_us": 20.0, "over_floor": 0.4, "timed_cache": cache})
    assert list(vklab.compare(before, after).table.verdict) == [verdict]
    assert ("below the floor" in vklab.tie_or_noise(before.iloc[0], after.iloc[0])) == (cache == "cold")


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        ({"time_us": 108.0}, "a tie"),
        ({"time_us": 115.0}, ""),
        ({"time_us": 115.0, "spread": 0.4}, "a tie"),
        ({"time_us": 300.0, "spread": 0.6}, "too noisy to tell"),
        ({"time_us": 300.0, "median_us": 400.0, "spread": 0.0}, "too noisy to tell"),
        ({"time_us": 300.0, "slowest_pass_us": 400.0}, "too noisy to tell"),
    ],
)
def test_a_tie_and_noise_are_told_from_a_gap(other, phrase):
    assert vklab.tie_or_noise({"time_us": 100.0}, other) == phrase


def test_saved_rows_of_ggml_pair_up_by_backend():
    vulkan, cuda = ({"engine": "ggml", "build": f"ggml 1.1.1 (abc), {each} on GPU"} for each in ("vulkan", "cuda"))
    table = vklab.compare(saved(vulkan, cuda), saved(cuda | {"time_us": 50.0}, {"engine": "ggml"})).table
    assert dict(zip(table.setting, table.speedup, strict=True)) == {"backend=vulkan": 1, "backend=cuda": 2}
    assert list(vklab.compare(saved(vulkan), saved(cuda | {"time_us": 50.0})).table.speedup) == [2]


def test_a_side_with_a_refused_row_names_its_build_once():
    rows = [
        {"engine": "ggml", "build": "ggml, edited"},
        {"engine": "ggml", "build": "ggml 1; a.comp edited", "tokens": 2},
    ]
    outcome = replace(vklab.compare(saved(*rows), saved(*rows)), names=("ggml", "ggml, edited"))
    assert "- **after**: ggml 1; a.comp edited\n" in outcome.markdown


def test_two_machines_are_both_named():
    outcome = vklab.compare(saved({}), saved({"device": "Other"}))
    assert "- **before**: a table; GPU\n- **after**: a table; Other\n" in outcome.markdown
    assert outcome.chart().to_dict()["title"]["subtitle"] == ["GPU", "Other"]


def test_text_stays_text_in_markdown():
    table = saved({"model": "a|b\n<i>*c*</i> _d_ @me q4_k"})
    assert "| a\\|b &lt;i&gt;\\*c\\*&lt;/i&gt; \\_d\\_ @\u200bme q4_k | f16 |" in vklab.compare(table, table).markdown


@pytest.mark.parametrize(
    ("before", "after", "options", "message"),
    [
        ("nave", "naive", {}, r"^before .*folder.*'nave'"),
        ("naive", "", {}, r"^after .*folder.*''"),
        ("naive", 3, {}, r"^after .*path.* int"),
        ("naive", Path(__file__).parent, {}, "needs libggml-base"),
        ("naive", saved({}), {}, r"before.*after.*saved results.*neither"),
        ("naive", "naive", {"presets": ["granite"]}, r"presets .*granite-1b.*'granite'"),
        ("naive", "naive", {"tokens": []}, r"tokens .*no values"),
        ("naive", "naive", {"tokens": [1, 0]}, r"tokens .*from 1\b.* 0$"),
        ("naive", "naive", {"tokens": range(1, 10**9)}, r" 1 to 1000\b"),
        ("naive", "naive", {"rounds": 1}, r"rounds .*from 3\b.* 1$"),
        (saved({}), saved({}), {"tokens": 1}, "for live sides"),
        (saved({}), saved({"tokens": 2}), {}, r"no row.*common"),
        (saved({}), saved({})[:0], {}, r"no row.*common"),
        (saved({}), saved({"time_us": 0.0}), {}, r"^after .*time_us.*positive"),
        (saved({}, {"device": "Other"}), saved({}), {}, r"^before .*same point.*device"),
        (saved({}), saved({"status": "fine"}), {}, r"^after .*status.*'fine'"),
        (saved({}), "| test | t/s |\n| tg8 | 1 ± 1 |", {}, r"whole models.*layer"),
        (Path("none.csv"), saved({}), {}, "before must be .*none.csv"),
        (pd.DataFrame({"model": []}), saved({}), {}, r"^before .*lacks tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(device, before, after, options, message):
    with pytest.raises((TypeError, ValueError, vklab.Unsupported), match=message):
        vklab.compare(before, after, **options, **({"device": device} if isinstance(before, str) else {}))
