import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import vklab
from tests.helpers import read_shader
from vklab.cli import main, record
from vklab.paths import DATA, NOTEBOOKS, short_name
from vklab.ui.playground import recording

CELLS = [
    "import pandas as pd\nimport vklab\nfrom lessons import Lesson\nlesson = Lesson()",
    '@lesson.experiment\ndef plain(device):\n    return pd.DataFrame({"name": ["NA", None], "value": [1.5, None]})',
    "raise SystemExit('a cell without an experiment has run')",
    '@lesson.experiment\ndef broken(device):\n    raise RuntimeError("out of order")',
    """BATCHES = [1, 2]

@lesson.experiment
def measured(device):
    return vklab.sweep(vklab.MoESpec(8, 2, 32, 32), BATCHES, op="topk_moe", quick=True, device=device)""",
]


@pytest.fixture
def output(tmp_path, monkeypatch):
    """A folder to record to, while the only notebook has the three experiments above."""
    nbformat.write(new_notebook(cells=[*map(new_code_cell, CELLS)]), tmp_path / "01_mine.ipynb")
    monkeypatch.syspath_prepend(NOTEBOOKS)
    monkeypatch.setattr(record, "NOTEBOOKS", tmp_path)
    return tmp_path / "data"


def test_it_runs_the_notebooks_experiments_and_goes_on_after_a_failure(output, capsys):
    assert main(["record", "--output", str(output)]) == 1
    assert "FAILED: out of order" in capsys.readouterr().out
    results, table = map(vklab.load_recording, sorted(output.iterdir()))
    assert results["status"].tolist() == ["ok", "ok"]
    assert table["name"].fillna("nothing").tolist() == ["NA", "nothing"]
    assert {*results["device"], *table["device"]} == {f"recorded on {vklab.open_device().capabilities.label}"}


def test_an_unknown_name_is_refused_before_anything_runs(output, capsys):
    assert main(["record", "plain", "plane", "--output", str(output)]) == 2
    assert "'plane'" in capsys.readouterr().err
    assert not output.exists()


def test_each_experiment_of_the_lessons_has_a_recording_and_each_recording_an_experiment(capsys):
    assert main(["record", "--list"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    recorded = {path.stem.partition("-")[2] for each in ("h100", "llvmpipe") for path in DATA.glob(f"{each}-*.csv")}
    assert sorted(listed) == sorted(recorded - {"models"})  # scripts/record_models.py takes that one


@pytest.mark.parametrize(("edited", "is_earlier"), [("router/keys.glsl", True), ("formats/q4_k.glsl", False)])
def test_only_a_shader_that_it_ran_makes_a_recording_an_earlier_one(output, monkeypatch, edited, is_earlier):
    assert main(["record", "measured", "--output", str(output)]) == 0
    monkeypatch.setattr("vklab.gpu.shader.read_shader", lambda file: "edited" if file == edited else read_shader(file))
    (table,) = map(vklab.load_recording, output.iterdir())
    assert table["device"].str.endswith("with earlier shaders").tolist() == [is_earlier, is_earlier]


def test_a_recording_opens_after_a_spreadsheet_has_saved_it_with_semicolons(tmp_path):
    original = DATA / "h100-caches.csv"
    pd.read_csv(original, dtype=str).to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-8-sig")
    pd.testing.assert_frame_equal(vklab.load_recording(tmp_path / "a.csv"), vklab.load_recording(original))


def test_a_recording_from_other_shaders_says_so(tmp_path):
    (tmp_path / "a.csv").write_text("device,shader_hash\na card,abc\n")
    assert vklab.load_recording(tmp_path / "a.csv")["device"].tolist() == ["recorded on a card, with earlier shaders"]


@pytest.mark.parametrize(
    ("device_name", "short"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("AMD Radeon 680M (RADV REMBRANDT)", "amd-radeon-680m"),
        ("Intel(R) Arc(tm) A770 Graphics (DG2)", "intel-arc-a770-graphics"),
        ("Intel(R) Iris(R) Xe Graphics (TGL GT2)", "intel-iris-xe-graphics-tgl-gt2"),
        ("Intel(R) Graphics (MTL)", "intel-graphics-mtl"),
        ("AMD Radeon(TM) 780M", "amd-radeon-780m"),
        ("AMD Radeon Graphics (RADV PHOENIX)", "amd-radeon-graphics-radv-phoenix"),
        ("llvmpipe (LLVM 23.1.1, 256 bits)", "llvmpipe"),
    ],
)
def test_each_device_records_to_a_file_of_its_own(device_name, short):
    assert short_name(device_name) == short


@pytest.mark.slow
def test_the_playgrounds_grid_is_recorded_under_the_devices_name(tmp_path, monkeypatch, capsys):
    small = {"experts": [40], "top_k": [8], "tokens": [1], "subgroup_size": [32]}
    for name, value in {"GRID": recording.GRID | small, "KERNELS": ("tiled_sorted",), "DATA": tmp_path}.items():
        monkeypatch.setattr(recording, name, value)
    assert main(["record", "--playground", "--device", "lavapipe", "--output", str(tmp_path)]) == 0
    assert list(recording.recordings()) == ["Recorded on llvmpipe"] and "2 ok" in capsys.readouterr().out
    monkeypatch.setattr("vklab.gpu.shader.read_shader", lambda file: "" if "q4_k" in file else read_shader(file))
    assert "earlier" not in recording.load(tmp_path / "llvmpipe-playground.jsonl.gz").label
    assert main(["record", "--playground", "ladder"]) == 2
