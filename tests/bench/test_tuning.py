import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import vklab
from vklab.bench.measure import Bench
from vklab.kernels.tuning_file import read_tuning, tuning_path, write_tuning
from vklab.results.row import Row, Status

SPEC = vklab.MoESpec(4, 2, 96, 96, "q8_0")
VERSION_1 = {
    "format_version": 1,
    "shapes": {
        "experts=4 top_k=2 d_model=96 d_ff=96 weights=q8_0/q8_0/q8_0 tokens<=4 variant=any": {
            "trials": [],
            "winner": {
                "variant": "naive",
                "tunables": {"gate_up": {"workgroup": 256}, "down": {"workgroup": 32}},
                "tokens": 4,
            },
        }
    },
}


@pytest.fixture(autouse=True)
def path(device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    path = tuning_path(device.capabilities)
    path.parent.mkdir(parents=True)
    return path


@pytest.fixture
def raced(monkeypatch):
    """Made-up times, in place of a clock: larger workgroups are faster, but the largest for down is wrong."""
    raced = []

    def measure(bench, points):
        sizes = [[point.policy.tunables[stage]["workgroup"] for stage in ("gate_up", "down")] for point in points]
        raced.append(sizes)
        wrong = Row(status=Status.WRONG, reason="far off")
        return [wrong if down == 256 else Row(status=Status.OK, time_us=1e4 / (up + down)) for up, down in sizes]

    monkeypatch.setattr(Bench, "measure", measure)
    return raced


def test_a_real_search_is_stored_and_used(device, path):
    table = vklab.tune(SPEC, 2, budget_s=0.01, variant="matvec", device=device)
    assert len(table) >= 3 and (table.status == "ok").all() and list(table.winner[:2]) == [True, False]
    reason = vklab.explain(SPEC, 2, variant="matvec", device=device).reason
    assert "tuned" in reason and str(path) in reason
    assert (
        vklab.measure(SPEC, 2, variant="matvec", device=device).tunables
        == f"gate_up: {table.gate_up[0]}; down: {table.down[0]}"
    )
    assert "tuned" not in vklab.explain(SPEC, 2, device=device).reason


def test_the_fastest_that_is_right_wins(device, raced):
    table = vklab.tune(SPEC, 2, variant="naive", device=device)
    assert (table.gate_up[0], table.down[0], table.winner.sum()) == ("workgroup=256", "workgroup=128", 1)
    wrong = table[table.status == "wrong"]
    assert len(wrong) and wrong.time_us.isna().all()


def test_an_interrupted_search_resumes(device, raced, monkeypatch):
    first = vklab.tune(SPEC, 2, budget_s=1e-6, variant="naive", device=device)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="resumes"):
        patch.setattr(Bench, "measure", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert vklab.tune(SPEC, 2, variant="naive", device=device).equals(first)
    tried, rounds = [sizes for race in raced for sizes in race], len(raced)
    vklab.tune(SPEC, 2, budget_s=1e-6, variant="naive", device=device)
    assert raced[rounds][2:] and not any(sizes in tried for sizes in raced[rounds][2:])  # after the two incumbents


def test_a_version_1_file_serves_its_device_and_batches_alone(device, path):
    path.write_text(json.dumps(VERSION_1))
    plan = vklab.explain(SPEC, 3, device=device)
    assert (plan.variant, plan.down.tunables) == ("naive", {"workgroup": 32})
    assert vklab.explain(SPEC, 5, device=device).variant != "naive"
    assert vklab.explain(replace(SPEC, d_ff=64), 3, device=device).variant != "naive"
    assert vklab.explain(SPEC, 3, device=device.claiming(driver="a newer one")).variant != "naive"


@pytest.mark.parametrize(
    "text",
    ['{"format_ver', '{"format_version": 2}', "[]"]
    + [json.dumps(VERSION_1).replace(*damage) for damage in [("256", "7"), ("naive", "nave"), ("[]", "[{}]")]],
)
def test_a_file_that_cannot_be_used_is_reported_and_kept(device, path, text):
    path.write_text(text)
    with pytest.warns(UserWarning, match="tuning file"):
        assert "tuned" not in vklab.explain(SPEC, 3, device=device).reason
    with pytest.raises(ValueError, match="tuning file"):
        vklab.tune(SPEC, 3, budget_s=0.01, device=device)
    assert path.read_text() == text


def test_writers_at_once_lose_no_entry(device):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: write_tuning(device.capabilities, str(key), {"trials": []}), range(32)))
    assert len(read_tuning(device.capabilities)) == 32


def test_without_a_home_everything_runs_and_tuning_is_refused_at_once(device, monkeypatch, raced):
    for variable in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.path.expanduser", str)
    assert vklab.MoELayer.random(SPEC, device=device)([[1.0] * 96]).any()
    with pytest.raises(OSError, match="set XDG_DATA_HOME"):
        vklab.tune(SPEC, device=device)
    assert not raced


def test_a_faster_row_that_is_not_the_winner_says_why(device, monkeypatch):
    def measure(bench, points):
        return [Row(status=Status.OK, time_us=99.5 if index else 100.0) for index in range(len(points))]

    monkeypatch.setattr(Bench, "measure", measure)
    table = vklab.tune(SPEC, 2, budget_s=1e-6, variant="naive", device=device)
    assert (table.winner[0], table.time_us[0], table.reason[0]) == (True, 100, "")
    assert table.time_us[1] < 100 and "tie" in table.reason[1] and "noise" in table.reason[1]


def timed(time_us, spread=0.0):
    return Row(status=Status.OK, time_us=time_us, median_us=time_us, spread=spread)


@pytest.fixture
def tune_with(device, monkeypatch):
    """Tunes for one round, with made-up rows by variant, and returns the variant that the plan then takes."""

    def tune_with(row_of):
        def measure(bench, points):
            return [row_of(point.policy.variant.name, place) for place, point in enumerate(points)]

        monkeypatch.setattr(Bench, "measure", measure)
        vklab.tune(SPEC, 1, quick=True, device=device)
        return vklab.explain(SPEC, 1, device=device).variant

    return tune_with


@pytest.mark.parametrize(
    ("of_the_pick", "of_the_rival", "rival_wins"),
    [
        (timed(100), timed(80), True),
        (timed(100), timed(99), False),
        (timed(100), timed(95), True),
        (timed(100, spread=0.1), timed(95, spread=0.1), False),
        (timed(100, spread=0.3), timed(80, spread=0.3), False),
        (timed(4000, spread=1.5), timed(1400), False),
        (timed(4000), timed(1400, spread=1.5), False),
        (Row(status=Status.UNSUPPORTED), timed(1400), False),
        (Row(status=Status.WRONG), timed(1400), True),
    ],
    ids=["clear", "tie", "steady", "shaky", "uncertain", "noisy pick", "noisy rival", "pick not timed", "pick wrong"],
)
def test_only_a_clear_win_replaces_the_plans_pick(device, tune_with, of_the_pick, of_the_rival, rival_wins):
    pick = vklab.explain(SPEC, 1, device=device).variant
    rows = {pick: of_the_pick, "tiled_sorted": of_the_rival}
    assert tune_with(lambda name, place: rows.get(name, timed(1e6))) == ("tiled_sorted" if rival_wins else pick)


def test_a_stall_of_whoever_runs_first_makes_no_winner(device, tune_with):
    pick = vklab.explain(SPEC, 1, device=device).variant
    assert tune_with(lambda name, place: timed(100 if place else 4000)) == pick


def test_the_plans_pick_takes_its_place_back_from_a_slower_winner(device, tune_with):
    pick = vklab.explain(SPEC, 1, device=device).variant
    assert tune_with(lambda name, place: timed(100 if name == "tiled_sorted" else 200)) == "tiled_sorted"
    assert tune_with(lambda name, place: timed(50 if name == pick else 1400)) == pick


def test_a_time_below_the_floor_never_wins(device, monkeypatch):
    def measure(bench, points):
        impossible = Row(status=Status.OK, time_us=1.0, over_floor=0.1, reason="below the floor")
        return [Row(status=Status.OK, time_us=100.0), *(impossible for _ in points[1:])]

    monkeypatch.setattr(Bench, "measure", measure)
    table = vklab.tune(SPEC, 2, budget_s=1e-6, variant="naive", device=device)
    assert (table.winner[0], table.time_us[0], table.reason[1]) == (True, 100, "below the floor")


@pytest.mark.slow
def test_a_quick_tuning_races_the_contenders_with_their_defaults():
    table = vklab.tune(SPEC, 2, quick=True)
    assert table["variant"].is_unique and {"matvec", "matvec_fused", "tiled_sorted"} <= set(table["variant"])
    (winner,) = table.loc[table["winner"] & (table["status"] == "ok"), "variant"]
    plan = vklab.explain(SPEC, 2)
    assert plan.variant == winner and "tuned" in plan.reason and not plan.estimated
