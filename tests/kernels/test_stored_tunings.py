"""A tuning that an earlier release stored, with other shaders, is checked once before it runs."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import vklab
from vklab.kernels import tuned
from vklab.kernels.tuning_file import tuning_path
from vklab.moe.accuracy import Verdict

SPEC = vklab.MoESpec(4, 2, 96, 96, "q8_0")
TUNING = (Path(__file__).parents[1] / "release/254d1b0/tuning.json").read_text()
KEY, ENTRY = next(item for item in json.loads(TUNING)["shapes"].items() if "<=4 variant=matvec" in item[0])


@pytest.fixture
def old_tuning(device, tmp_path, monkeypatch):
    """Where that release would have put it on this device."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    current = tuning_path(device.capabilities)
    current.parent.mkdir(parents=True)
    return current.with_name(f"{current.name.partition('-')[0]}-{json.loads(TUNING)['shader_hash']}.json")


def explained(device):
    return vklab.explain(SPEC, 4, variant="matvec", device=device)


def run_layer(device):
    vklab.MoELayer.random(SPEC, device=device)(np.ones((4, 96)), variant="matvec")


def run_sweep(device):
    assert vklab.measure(SPEC, 4, variant="matvec", quick=True, device=device).status == "ok"


def test_explain_shows_it_without_checking_or_storing_it(device, old_tuning, monkeypatch):
    old_tuning.write_text(TUNING)
    monkeypatch.setattr(tuned, "judge", None)
    plan = explained(device)
    assert str(old_tuning) in plan.reason and "checked before" in plan.reason
    assert plan.down.tunables == ENTRY["winner"]["tunables"]["down"]
    assert list(old_tuning.parent.iterdir()) == [old_tuning]


def test_explain_leaves_no_file_in_a_fresh_home(tmp_path):
    folders = dict.fromkeys(("XDG_CACHE_HOME", "XDG_DATA_HOME"), str(tmp_path))
    script = "import vklab; print(vklab.explain(vklab.preset('granite-3b'), device=vklab.policies.PROFILES['RDNA']))"
    subprocess.run([sys.executable, "-c", script], env=os.environ | folders, check=True, capture_output=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("run", [run_layer, run_sweep])
def test_it_is_checked_once_and_then_used(device, old_tuning, monkeypatch, run):
    old_tuning.write_text(TUNING)
    run(device)
    assert json.loads(tuning_path(device.capabilities).read_text())["shapes"][KEY]["winner"] == ENTRY["winner"]
    monkeypatch.setattr(tuned, "judge", None)
    run(device)
    plan = explained(device)
    assert "tuned" in plan.reason and "checked before" not in plan.reason
    assert plan.down.tunables == ENTRY["winner"]["tunables"]["down"]
    assert old_tuning.read_text() == TUNING


def check_dropped_with_one_warning(device, words):
    with pytest.warns(UserWarning, match=words):
        run_layer(device)
    with warnings.catch_warnings(action="error"):
        run_layer(device)
    assert "tuned" not in explained(device).reason


def test_a_winner_whose_tunable_is_gone_is_dropped(device, old_tuning):
    old_tuning.write_text(TUNING.replace('"workgroup"', '"threads"'))
    assert "tuned" not in explained(device).reason
    check_dropped_with_one_warning(device, "threads")


def test_a_winner_that_is_wrong_is_dropped(device, old_tuning, monkeypatch):
    old_tuning.write_text(TUNING)
    monkeypatch.setattr(tuned, "judge", lambda *_: Verdict(1, 1e-5, "far off"))
    check_dropped_with_one_warning(device, "far off")
