import numpy as np
import pytest
from lessons import routing
from lessons.routing import evenness, imbalance, load_trace

import vklab

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")
IDS = np.array([[0, 1], [3, 0], [0, 2]])


def saved(tmp_path, array):
    np.save(path := tmp_path / "my ids.npy", array)
    return path


def test_the_device_routes_as_the_trace_says(device):
    trace = load_trace(routing.TRACE, vklab.preset("granite-1b"))
    assert trace.shape == (24, 512, 8)
    row = vklab.measure(vklab.MoESpec(32, 8, 64, 128, "q8_0"), 4, routing=trace[1], quick=True, device=device)
    assert row["status"] == "ok"  # so the device chose the reference's experts
    assert row["active_experts"] == len(np.unique(trace[1, :4]))


@pytest.mark.parametrize("array", [IDS, IDS[None], IDS.astype(np.uint8), IDS.astype(">i2"), np.asfortranarray(IDS)])
def test_ids_load_however_they_were_saved(tmp_path, array):
    assert load_trace(str(saved(tmp_path, array)), SPEC).tolist() == [IDS.tolist()]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (IDS.astype(float), "must hold integers, not float64"),
        (IDS.astype(object), "not a whole array of numbers"),
        (IDS.ravel(), r"must have shape \[layers, tokens, top_k\] or \[tokens, top_k\], not \[6\]"),
        (IDS[:0], "must have shape"),
        (IDS.T, r"must have shape \[tokens, 2\], not \[2, 3\]"),
        (np.stack([IDS, IDS + 1]), "layer 1 of .* is 4; ids must be from 0 to 3"),
        (IDS + 2**32, "ids must be from 0 to 3"),
        (IDS // 2, "names one expert twice"),
    ],
)
def test_bad_ids_are_refused_with_the_reason(tmp_path, array, message):
    with pytest.raises(ValueError, match=message):
        load_trace(saved(tmp_path, array), SPEC)


def test_other_files_are_refused_by_name(tmp_path):
    whole = saved(tmp_path, IDS).read_bytes()
    np.savez(tmp_path / "ids.npz", IDS)
    for content in (b"", b"0,1\n3,0\n", whole[:20], whole[:-1], (tmp_path / "ids.npz").read_bytes()):
        (path := tmp_path / "other.npy").write_bytes(content)
        with pytest.raises(ValueError, match=r"other\.npy is not a whole array of numbers"):
            load_trace(path, SPEC)
        assert path.read_bytes() == content


def test_too_many_ids_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(routing, "MAX_IDS", 5)
    with pytest.raises(ValueError, match="holds 6 ids, and the limit is 5"):
        load_trace(saved(tmp_path, IDS), SPEC)


def test_imbalance_and_evenness():
    even, same = np.arange(8).reshape(4, 2), np.tile([0, 1], (4, 1))
    assert (imbalance(even, 8), imbalance(same, 8)) == (1, 4)
    assert (evenness(even), evenness(same)) == pytest.approx((8, 2))


def test_replay_takes_the_most_and_the_least_even_layer_and_does_not_repeat_a_short_trace(device, defined_in, words):
    replay = defined_in("06_real_routing")["replay"]
    table = replay(device, np.stack([IDS, np.tile([0, 1], (3, 1)), [[0, 1], [2, 3], [1, 2]]]), SPEC)
    assert set(table["status"]) == {"ok"}
    read = table[table["tokens"] == 3].set_index("routing")["active_experts"]
    assert list(read.index) == ["uniform", "zipf", "real layer 2", "real layer 1"]
    assert (read["real layer 2"], read["real layer 1"]) == (4, 2)
    assert set(table["tokens"]) == {1, 3} and "up to 3 tokens" in words(routing.replayed(table))


def test_the_caches_hits_on_ids_worked_by_hand_and_on_the_trace(defined_in, cell_with, words):
    names = defined_in("06_real_routing")
    exec(cell_with("06_real_routing", "def least_recently_used"), names)
    ids = np.array([[0, 1], [2, 0], [3, 1], [0, 2]])
    assert names["least_recently_used"](ids, 3).tolist() == [[0, 0], [0, 1], [0, 1], [0, 1]]
    assert names["most_popular"](ids, 2).tolist() == [[1, 1], [0, 1], [0, 1], [1, 0]]
    assert "uniform routing **50%**, least recently used **72%**, most popular **75%**" in words(
        routing.hit_rates(names["rates"], names["spec"])
    )
    assert "75% against 72%" in cell_with("06_real_routing", "## Offloading")
