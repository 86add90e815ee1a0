import pytest

import vklab
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.workbench.battery import CASES, Trial, run_case

QUICK = (*ROUTERS, "plain", "matvec", "matvec_fused", "tiled_sorted", "coopmat", "coopmat_direct", "coopmat_stream")
TRIALS = [
    pytest.param(case, variant, id=f"{variant}-{case.name}", marks=[] if variant in QUICK else pytest.mark.slow)
    for op, variants in {"topk_moe": ROUTERS, "mul_mat_id": VARIANTS}.items()
    for variant in variants
    for case in CASES
    if case.op == op
]


@pytest.mark.parametrize(("case", "variant"), TRIALS)
def test_hard_case(device, case, variant):
    if variant not in vklab.variants(case.op, device=device, int8=True):
        pytest.skip(f"{device.name} cannot run {variant}")
    result = run_case(case, Trial(device, variant))
    is_over_limit = (variant, case.name) == ("plain", "too many workgroups") and "limit" in result.reason
    has_one_size = case.name == "narrow and wide subgroups" and "only at the device's own subgroup" in result.reason
    assert result.status == ("unavailable" if is_over_limit or has_one_size else "pass"), result.reason
