"""What users hold of release 254d1b0 must keep working. The files beside this were made by that release."""

import json
import warnings
from pathlib import Path

import pytest

import vklab
from vklab.kernels import tuned
from vklab.kernels.tuning_file import tuning_path
from vklab.moe.accuracy import Verdict
from vklab.ui.workbench import add_shader

FILES = Path(__file__).with_name("254d1b0")
SPEC = vklab.MoESpec(4, 2, 96, 96, "q8_0")
TUNING = (FILES / "tuning.json").read_text()


def test_a_copy_of_its_naive_kernel_is_right(device):
    add_shader("mine", "naive", FILES / "naive.comp")
    table = vklab.sweep(SPEC, 2, variant="mine", op=["layer", "mul_mat_id"], quick=True, device=device)
    assert list(table.status) == ["ok", "ok"]


def test_its_results_open_compare_and_take_more_rows(device, tmp_path):
    (path := tmp_path / "sweep.csv").write_bytes((FILES / "sweep.csv").read_bytes())
    old = vklab.load_results(path)
    assert list(old.variant) == ["matvec", "naive"] * 2 and (old.time_us > 0).all()
    assert set(zip(old.device_kind, old.timed_clock, old.timed_cache, strict=True)) == {("cpu", "device", "cold")}
    new = vklab.sweep(SPEC, [1, 2], variant=["matvec", "naive"], seed=0, path=path, device=device)
    assert vklab.compare(old, new).table.speedup.notna().sum() == 4
    assert vklab.load_results(path)[old.columns][:4].equals(old)


@pytest.fixture
def old_tuning(device, tmp_path, monkeypatch):
    """Where that release would have put it on this device."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    current = tuning_path(device.capabilities)
    current.parent.mkdir(parents=True)
    return current.with_name(f"{current.name.partition('-')[0]}-{json.loads(TUNING)['shader_hash']}.json")


def test_its_tuning_is_checked_once_and_then_used(device, old_tuning, monkeypatch):
    old_tuning.write_text(TUNING)
    key, entry = next(item for item in json.loads(TUNING)["shapes"].items() if "<=4 variant=matvec" in item[0])
    plan = vklab.explain(SPEC, 4, variant="matvec", device=device)
    assert "tuned" in plan.reason and plan.down.tunables == entry["winner"]["tunables"]["down"]
    assert json.loads(tuning_path(device.capabilities).read_text())["shapes"][key]["winner"] == entry["winner"]
    monkeypatch.setattr(tuned, "judge", None)
    assert "tuned" in vklab.explain(SPEC, 3, variant="matvec", device=device).reason
    assert old_tuning.read_text() == TUNING


@pytest.mark.parametrize("fate", ["gone", "wrong"])
def test_a_winner_that_is_gone_or_wrong_is_dropped_with_one_warning(device, old_tuning, monkeypatch, fate):
    old_tuning.write_text(TUNING.replace('"workgroup"', '"threads"') if fate == "gone" else TUNING)
    if fate == "wrong":
        monkeypatch.setattr(tuned, "judge", lambda *_: Verdict(1, 1e-5, "far off"))
    with pytest.warns(UserWarning, match="no longer used.*" + {"gone": "threads", "wrong": "far off"}[fate]):
        assert "tuned" not in vklab.explain(SPEC, 4, variant="matvec", device=device).reason
    with warnings.catch_warnings(action="error"):
        assert "tuned" not in vklab.explain(SPEC, 4, variant="matvec", device=device).reason
