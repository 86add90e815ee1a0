"""Find out which lane holds which element of a 16×8×16 cooperative-matrix product. Vulkan leaves that to the driver.

Our kernels know one organization, NVIDIA's, which include/fragments.glsl describes. The 32 lanes form 8 groups of 4.
A group holds two rows of the weights and one token; a lane's place in its group gives it four columns. Within a lane,
the driver may keep the elements in any order.
"""

import numpy as np

from vklab.gpu.array import read
from vklab.gpu.buffer import Buffer
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch, Fill

PLAIN_ORDER = (*range(8), *range(4))
_LANES = 32
_WORDS_PER_LANE = 16  # 8 weights, 4 activations and 4 sums


def probe_order(device: LogicalDevice) -> tuple[int, ...]:
    """The device's order, as `derive_order` gives it. Empty if it has no such matrices."""
    if (16, 8, 16) not in device.capabilities.matrix_shapes or device.capabilities.subgroup_size != _LANES:
        return ()
    found = Buffer(device, 4 * _LANES * _WORDS_PER_LANE)
    probe = Dispatch("probe", Shader("probes/fragment_order.comp"), 1, {"Found": found, "WORKGROUP": _LANES}, _LANES)
    Program(device, [Fill(found, 0), probe]).run()
    return derive_order(read(device, found).view(np.uint32).reshape(_LANES, _WORDS_PER_LANE))


def derive_order(probed: np.ndarray) -> tuple[int, ...]:
    """The element indices that put a lane's weights (8), then its sums (4), in the order of include/fragments.glsl.

    `probed` [32 lanes, 16] is what probes/fragment_order.comp wrote. What the driver calls a row, a token or a column
    does not matter, as long as the three matrices agree. Empty if the lanes are organized in another way.
    """
    weight_rows, weight_columns = np.divmod(probed[:, :8], 16)
    tokens, columns = np.divmod(probed[:, 8:12], 16)
    sum_rows, sum_tokens = np.divmod(probed[:, 12:], 8)
    group, place = np.divmod(np.arange(_LANES), 4)
    token_of_group = tokens[::4, 0]
    rows_of_group = np.sort(weight_rows[::4])[:, [0, -1]]
    is_known_organization = (
        len(set(token_of_group)) == 8
        and len(set(rows_of_group.flat)) == 16
        and len(set(columns.flat)) == 16
        and (tokens == token_of_group[group, None]).all()
        and (columns == columns[place]).all()
    )
    if not is_known_organization:
        return ()

    # For each element in our order: flags [lane, element] for where each lane has it.
    wanted = []
    for column_pair, row, column in np.ndindex(2, 2, 2):
        is_row = weight_rows == rows_of_group[group, row, None]
        wanted.append(is_row & (weight_columns == columns[:, 2 * column_pair + column, None]))
    for row, token in np.ndindex(2, 2):
        is_row = sum_rows == rows_of_group[group, row, None]
        wanted.append(is_row & (sum_tokens == token_of_group[2 * place + token, None]))
    in_all_lanes = [np.flatnonzero(flags.all(axis=0)) for flags in wanted]
    if not all(len(elements) for elements in in_all_lanes):
        return ()
    return tuple(int(elements[0]) for elements in in_all_lanes)
