import pandas as pd
import pytest

import vklab
from vklab.cli import main
from vklab.ui.lessons import experiments as registry
from vklab.ui.playground import recording


def plain(device):
    return pd.DataFrame({"name": ["NA", None], "value": [1.5, None]})


def broken(device):
    raise RuntimeError("out of order")


def measured(device):
    return vklab.sweep(vklab.MoESpec(8, 2, 32, 32), [1, 2], op="topk_moe", **registry.quickly(device))


@pytest.fixture(autouse=True)
def three_experiments(monkeypatch):
    monkeypatch.setattr(registry, "experiments", lambda: {each.__name__: each for each in (plain, broken, measured)})


def test_it_goes_on_after_a_failure_and_its_files_load_as_recorded(tmp_path, capsys):
    assert main(["record", "--output", str(tmp_path)]) == 1
    assert "FAILED: out of order" in capsys.readouterr().out
    results, table = map(registry.load_recording, sorted(tmp_path.iterdir()))
    assert results["status"].tolist() == ["ok", "ok"]
    assert table["name"].fillna("nothing").tolist() == ["NA", "nothing"]
    assert {*results["device"], *table["device"]} == {f"recorded on {vklab.open_device().capabilities.label}"}


def test_an_unknown_name_is_refused_before_anything_runs(tmp_path, capsys):
    assert main(["record", "plain", "plane", "--output", str(tmp_path)]) == 2
    assert "not 'plane'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_only_an_h100_writes_the_files_that_the_lessons_read():
    assert registry.recording_path(plain, "NVIDIA H100 80GB HBM3") == registry.recording_path(plain)
    assert registry.recording_path(plain, "AMD Radeon 680M (RADV REMBRANDT)").name == "amd-radeon-680m-plain.csv"


@pytest.mark.parametrize(
    ("device_name", "short"),
    [
        ("Intel(R) Arc(tm) A770 Graphics (DG2)", "intel-arc-a770-graphics"),
        ("Intel(R) Iris(R) Xe Graphics (TGL GT2)", "intel-iris-xe-graphics-tgl-gt2"),
        ("Intel(R) Graphics (MTL)", "intel-graphics-mtl"),
        ("AMD Radeon(TM) 780M", "amd-radeon-780m"),
        ("AMD Radeon Graphics (RADV PHOENIX)", "amd-radeon-graphics-radv-phoenix"),
        ("llvmpipe (LLVM 23.1.1, 256 bits)", "llvmpipe"),
    ],
)
def test_each_device_records_to_a_file_of_its_own(device_name, short):
    assert registry.recording_path(len, device_name).name == f"{short}-len.csv"


@pytest.mark.slow
def test_the_playgrounds_grid_is_recorded_under_the_devices_name(tmp_path, monkeypatch, capsys):
    small = {"experts": [40], "top_k": [8], "tokens": [1], "subgroup_size": [32]}
    for name, value in {"GRID": recording.GRID | small, "KERNELS": ("naive",), "DATA": tmp_path}.items():
        monkeypatch.setattr(recording, name, value)
    assert main(["record", "--playground", "--device", "lavapipe", "--output", str(tmp_path)]) == 0
    assert list(recording.recordings()) == ["Recorded on llvmpipe"] and "2 ok" in capsys.readouterr().out
    assert main(["record", "--playground", "ladder"]) == 2
