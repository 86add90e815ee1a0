"""Results and tunings are stored under a `Variant`'s digest, so two whose grids differ anywhere never share one."""

import subprocess
import sys
from functools import partial

import pytest

import vklab
from tests.helpers import read_shader

GLSL = read_shader("matvec/plain.comp")
SPEC = vklab.MoESpec(4, 2, 64, 96, "f32")  # 96 rows, which are no multiple of 64


def variant(grid):
    return vklab.Variant("mine", GLSL, grid, layout="f32")


def rounded_up(p):
    return -(-p.rows // 64), p.tokens * p.top_k


def rounded_down(p):
    return p.rows // 64, p.tokens * p.top_k


def from_cell(text):
    namespace = {"__name__": "__main__", "partial": partial}
    exec(text, namespace)
    return namespace


# Each differs only at rows == N, which no sample of shapes would find.
CELLS = {
    "constant": "grid = lambda p: 1 + (p.rows == N)",
    "global": "odd = N\ngrid = lambda p: 1 + (p.rows == odd)",
    "global in a comprehension": "odd = N\ngrid = lambda p: tuple(1 + (n == odd) for n in [p.rows])",
    "default": "grid = lambda p, odd=N: 1 + (p.rows == odd)",
    "closure": "grid = (lambda odd: lambda p: 1 + (p.rows == odd))(N)",
    "partial": "grid = partial(lambda odd, p: 1 + (p.rows == odd), N)",
    "recursive helper": "def count(n): return count(n - 1) if n == N else 1\ngrid = lambda p: count(p.rows)",
    "cached helper": "from functools import cache\nf = cache(lambda n: 1 + (n == N))\ngrid = lambda p: f(p.rows)",
    "array": "import numpy as np\nodd = np.array([N])\ngrid = lambda p: 1 + int(np.isin(p.rows, odd))",
    "object": "class Grid:\n  odd = N\n  def __call__(self, p): return 1 + (p.rows == self.odd)\ngrid = Grid()",
    "module": "m = type(__import__('os'))('mine')\nm.odd = N\ngrid = lambda p: 1 + (p.rows == m.odd)",
}


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_grids_that_differ_at_one_shape_have_different_digests(cell):
    def digest(rows, blank_lines=""):
        return variant(from_cell(blank_lines + cell.replace("N", str(rows)))["grid"]).digest

    assert digest(12_345) != digest(12_346)
    assert digest(12_345) == digest(12_345, blank_lines="\n\n")


def test_the_digest_follows_a_global_that_changes_later():
    namespace = from_cell(CELLS["global"].replace("N", "5"))
    mine = variant(namespace["grid"])
    before = mine.digest
    namespace["odd"] = 6
    assert mine.digest != before


def test_a_grid_whose_state_cannot_be_read_shares_its_digest_with_none():
    cell = "hidden = (n for n in [1])\ngrid = lambda p: 1 + (hidden is None)"
    first, second = (variant(from_cell(cell)["grid"]) for _ in range(2))
    assert first.digest == first.digest != second.digest


def test_the_same_grid_has_the_same_digest_in_another_process():
    cell = "import math\ngrid = lambda p: math.ceil(p.rows / 64) + (p.format in {'q4_0', 'q8_0', 'f16', 'bf16'})"
    script = f"{cell}\nimport vklab\nprint(vklab.Variant('mine', {GLSL!r}, grid, layout='f32').digest)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == variant(from_cell(cell)["grid"]).digest


def test_a_resumed_sweep_checks_the_other_grid_for_itself(lavapipe, tmp_path):
    options = {"op": "mul_mat_id", "quick": True, "path": tmp_path / "sweep.csv", "device": lavapipe}
    assert list(vklab.sweep(SPEC, 2, variant=variant(rounded_up), **options).status) == ["ok"]
    assert list(vklab.sweep(SPEC, 2, variant=variant(rounded_down), **options).status) == ["wrong"]


def test_one_sweep_does_not_take_two_grids_for_one(lavapipe):
    with pytest.raises(ValueError, match="name"):
        vklab.sweep(SPEC, 2, variant=[variant(rounded_up), variant(rounded_down)], device=lavapipe)


def test_a_tuning_serves_only_its_own_grid(lavapipe, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert vklab.tune(SPEC, 2, budget_s=1e-3, variant=variant(rounded_up), device=lavapipe).winner.any()
    assert "tuned" in vklab.explain(SPEC, 2, variant=variant(rounded_up), device=lavapipe).reason
    assert "tuned" not in vklab.explain(SPEC, 2, variant=variant(rounded_down), device=lavapipe).reason
