"""What several test files need. None of it comes from the package, so a fault there cannot hide itself here."""

from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "notebooks"
SHADERS = ROOT / "shaders"


def read_shader(file):
    return (SHADERS / file).read_text(encoding="utf-8")


def relative_error(result, expected):
    """In float64. If the result holds NaN, so does this, and every comparison with it is false."""
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(result) - expected) / np.linalg.norm(expected)


def exact_product(w, x, ids):
    """What `vklab.mul_mat_id` must give for x [tokens, cols], in float64."""
    return np.einsum("tkrc,tc->tkr", w.dequantize().astype(np.float64)[ids], x)
