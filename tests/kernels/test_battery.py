import pytest

import vklab
from vklab.bench.battery import CASES, Trial, run_case
from vklab.kernels.variants import ROUTERS, VARIANTS

TRIALS = [
    pytest.param(case, variant, id=f"{variant}-{case.name}")
    for op, variants in {"topk_moe": ROUTERS, "mul_mat_id": VARIANTS}.items()
    for variant in variants
    for case in CASES
    if case.op == op
]


@pytest.mark.parametrize(("case", "variant"), TRIALS)
def test_hard_case(device, case, variant):
    if variant not in vklab.variants(case.op, device=device):
        pytest.skip(f"{device.name} cannot run {variant}")
    row = run_case(case, Trial(device, variant))
    assert row["status"] == "pass", row["reason"]
