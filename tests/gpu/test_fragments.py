import numpy as np
import pytest

from vklab.gpu import fragments
from vklab.gpu.fragments import PLAIN_ORDER, derive_order
from vklab.gpu.shader import Shader, read_source


def probed(row=lambda g, r: g + 8 * r, column=lambda t, j: 2 * t + j % 2 + j // 2 * 8):
    """What the probe writes on a driver that keeps its elements in the plain order, under these names."""
    return np.array(
        [
            [row(g, i // 2 % 2) * 16 + column(t, i // 4 * 2 + i % 2) for i in range(8)]
            + [g * 16 + column(t, j) for j in range(4)]
            + [row(g, i // 2) * 8 + 2 * t + i % 2 for i in range(4)]
            for g in range(8)
            for t in range(4)
        ]
    )


def test_the_names_of_rows_and_columns_do_not_matter():
    assert derive_order(probed()) == PLAIN_ORDER
    assert derive_order(probed(lambda g, r: 2 * g + r, lambda t, j: 4 * t + j)) == PLAIN_ORDER


def test_shuffled_elements_are_found():
    shuffled = probed()[:, [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 10, 11, 12, 14, 13, 15]]
    assert derive_order(shuffled) == (0, 1, 4, 5, 2, 3, 6, 7, 0, 2, 1, 3)


def test_other_organizations_are_refused():
    swapped = probed()
    swapped[[3, 9], :8] = swapped[[9, 3], :8]
    assert derive_order(swapped) == derive_order(np.zeros((32, 16), int)) == ()


def test_the_probe_runs_and_its_words_are_read(device, monkeypatch):
    """A shader that writes NVIDIA's answer stands in for the one that needs its matrices."""
    glsl = f"""#version 460
    layout(local_size_x_id = 0) in;
    layout(constant_id = 0) const uint WORKGROUP = 1;
    layout(binding = 0) writeonly buffer Found {{ uint found[512]; }};
    void main() {{ if (gl_LocalInvocationID.x == 0) found = uint[]({", ".join(map(str, probed().flat))}); }}"""
    if device.capabilities.subgroup_size > 32:
        pytest.skip("the probe's workgroup is smaller than a subgroup")
    monkeypatch.setattr(fragments, "Shader", lambda path: Shader.of(read_source("glsl", glsl)))
    nvidia = device.claiming(matrix_shapes=((16, 8, 16),), subgroup_size=32, size_control=False)
    nvidia.cache = {}  # so that its pipelines follow what it claims
    assert fragments.probe_order(nvidia) == PLAIN_ORDER
    assert fragments.probe_order(nvidia.claiming(matrix_shapes=((16, 16, 16),))) == ()
