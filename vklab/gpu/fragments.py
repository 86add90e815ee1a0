"""Find out which lane holds which element of a 16×8×16 cooperative-matrix product. Vulkan leaves that to the driver."""

import numpy as np

PLAIN_ORDER = (*range(8), *range(4))


def derive_order(probed: np.ndarray) -> tuple[int, ...]:
    """The element indices that put a lane's weights (8), then its sums (4), in the order of include/fragments.glsl.

    `probed` [32 lanes, 16] is what probes/fragment_order.comp wrote. What the driver calls a row, a token or a column
    does not matter, as long as the three matrices agree. Empty if the lanes are organized in another way.
    """
    rows, weight_columns = np.divmod(probed[:, :8], 16)
    tokens, columns = np.divmod(probed[:, 8:12], 16)
    sum_rows, sum_tokens = np.divmod(probed[:, 12:], 8)
    lane = np.arange(32)
    token_names, row_names = tokens[::4, 0], np.sort(rows[::4])[:, [0, -1]][lane // 4]
    if not (
        len(set(token_names)) == 8
        and len(set(row_names.flat)) == len(set(columns.flat)) == 16
        and (tokens == token_names[lane // 4, None]).all()
        and (columns == columns[lane % 4]).all()
    ):
        return ()

    def find(matches: np.ndarray) -> list[int]:
        return np.flatnonzero(matches.all(axis=0)).tolist()[:1]

    order = []
    for i in range(8):
        order += find((rows == row_names[:, [i // 2 % 2]]) & (weight_columns == columns[:, [i // 4 * 2 + i % 2]]))
    for i in range(4):
        order += find((sum_rows == row_names[:, [i // 2]]) & (sum_tokens == token_names[lane % 4 * 2 + i % 2, None]))
    return tuple(order) if len(order) == len(PLAIN_ORDER) else ()
