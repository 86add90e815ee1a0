"""What users hold of release 254d1b0 must keep working. The files beside this were made by that release."""

from pathlib import Path

import vklab

FILES = Path(__file__).with_name("254d1b0")
SPEC = vklab.MoESpec(4, 2, 96, 96, "q8_0")


def test_its_results_open_compare_and_take_more_rows(device, tmp_path):
    (path := tmp_path / "sweep.csv").write_bytes((FILES / "sweep.csv").read_bytes())
    old = vklab.load_results(path)
    assert list(old.variant) == ["matvec", "naive"] * 2 and (old.time_us > 0).all()
    assert set(zip(old.device_kind, old.timed_clock, old.timed_cache, strict=True)) == {("cpu", "device", "cold")}
    new = vklab.sweep(SPEC, [1, 2], variant=["matvec", "naive"], seed=0, path=path, device=device)
    assert vklab.compare(old, new).table.speedup.notna().sum() == 4
    assert vklab.load_results(path)[old.columns][:4].equals(old)
