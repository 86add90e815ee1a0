import numpy as np

from vklab.gpu.fragments import PLAIN_ORDER, derive_order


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
