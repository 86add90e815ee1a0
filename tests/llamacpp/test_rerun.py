import pytest

import vklab
from vklab.bench.measure import Bench

CASE = "MUL_MAT_ID(type_a={},type_b=f32,n_mats=4,n_used=2,b={},m={},n=3,k={}): 10 runs - {} us/run - 1 MFLOP/run"
PASTED = "\n".join(
    [
        "before:",
        CASE.format("q8_0", 0, 33, 64, 12.5),
        CASE.format("iq1_s", 0, 32, 256, 20),
        CASE.format("q4_K", 0, 32, 64, 30),
        "ADD(type=f32,ne=[1,1,1,1],nr=[1,1,1,1]): 10 runs - 1.0 us/run - 1 kB/run - 1 GB/s",
        "after:",
        CASE.format("q8_0", 0, 33, 64, 10),
        CASE.format("f32", 1, 65536, 65536, 40),
    ]
)


@pytest.fixture
def points(monkeypatch):
    seen, measure = [], Bench.measure
    monkeypatch.setattr(Bench, "measure", lambda bench, points: seen.extend(points) or measure(bench, points))
    return seen


def test_shapes_run_beside_their_pasted_times(device, points):
    table = vklab.rerun(vklab.read_bench(PASTED), device=device)
    assert list(table.status) == ["ok", "unsupported", "unsupported", "ok", "unsupported"]
    assert list(table.pasted_time_us) == [12.5, 20, 30, 10, 40]
    assert list(table.pasted_side) == ["before"] * 3 + ["after"] * 2
    assert list(table.pasted_line) == [2, 3, 4, 7, 8]
    assert "iq1_s" in table.reason[1] and "multiple of 256" in table.reason[2] and "bytes" in table.reason[4]
    assert table.time_us[0] == table.time_us[3] > 0 and table.time_us[[1, 2, 4]].isna().all()
    assert table.error[0] < table.tolerance[0] and set(table.device) == {device.capabilities.label}
    assert [(point.spec.d_ff, point.spec.d_model, point.tokens, point.shared_input) for point in points] == [
        (33, 64, 3, False),
        (32, 256, 3, False),
        (65536, 65536, 3, True),
    ]


def test_the_perf_logger_and_its_incomplete_shapes(device, tmp_path):
    text = """Vulkan Timings:
        MUL_MAT_ID q8_0 m=32 n=2 k=64 n_expert=4 batch=3: 2 x 5.5 us = 11 us
        MUL_MAT_ID_MUL MUL_MAT_ID_VEC q8_0 m=64 n=2 k=32 n_expert=4: 2 x 6.5 us = 13 us
        MUL_MAT_ID_VEC q8_0 m=64 n=2 k=32: 2 x 7.5 us = 15 us
    """
    table = vklab.rerun(vklab.read_bench(text), variant="naive", device=device)
    assert list(table.status) == ["ok", "ok", "unsupported"] and "does not give experts" in table.reason[2]
    assert list(table.tokens) == [3, 1, 1] and list(table.shared_input[:2]) == [True, False]
    assert set(table.variant) == {"naive"}
    vklab.save_results(table, tmp_path / "rerun.csv")
    assert vklab.load_results(tmp_path / "rerun.csv")[table.columns].equals(table)


@pytest.mark.parametrize(
    ("products", "shared"),
    [
        ([("q8_0", 64, 32, 4), ("q8_0", 32, 64, 8)], [False, True]),
        (
            [("q8_0", 64, 32, 2), ("f16", 64, 32, 2), ("q8_0", 32, 64, 4), ("f16", 32, 64, 4)],
            [False, False, True, True],
        ),
        ([("q8_0", 96, 32, 4), ("q8_0", 64, 96, 4)], [False, True]),
    ],
    ids=["separate", "mixed formats", "merged"],
)
def test_the_loggers_down_has_an_input_for_each_slot(device, products, shared):
    text = "".join("MUL_MAT_ID {} m={} n=2 k={} n_expert=4 batch=3: {} x 5 us\n".format(*shape) for shape in products)
    table = vklab.rerun(vklab.read_bench(text), variant="naive", device=device)
    assert list(table.shared_input) == shared and set(table.status) == {"ok"}


@pytest.mark.slow
def test_ggml_runs_the_formats_that_vklab_lacks(device):
    rows = vklab.read_bench("\n".join(CASE.format(name, 1, 32, 256, 5) for name in ("iq1_s", "iq1_m", "nvfp4", "q9_z")))
    table = vklab.rerun(rows, engine="ggml", device=device)
    if "conda-forge" in table.reason[0]:
        pytest.skip(table.reason[0])
    assert list(table.status) == ["ok", "ok", "ok", "unsupported"] and "knows no q9_z" in table.reason[3]


@pytest.mark.parametrize(
    "f16_case",
    [
        CASE.format("f16", 0, 32, 64, 7).replace("type_b=f32", "type_b=f16"),
        "MUL_MAT_ID(name=down,type=f32,ne=[32,2,3,1],op_params=[],"
        "sources=f16[64,32,4,1],f16[64,2,3,1],i32[2,3,1,1]): 10 runs - 7.00 us/run",
    ],
    ids=["type_b", "exported from a model"],
)
def test_a_row_with_f16_inputs_does_not_get_the_time_of_f32_ones(device, f16_case):
    rows = vklab.read_bench("\n".join([CASE.format("f16", 0, 32, 64, 5), f16_case]))
    table = vklab.rerun(rows, variant="naive", device=device)
    assert list(table.status) == ["ok", "unsupported"] and "input is f16" in table.reason[1]
    assert list(table.time_us.isna()) == [False, True]


def test_one_row_of_a_filtered_table(device):
    table = vklab.rerun(vklab.read_bench(PASTED).iloc[1], device=device)
    assert (list(table.weights), list(table.pasted_time_us)) == (["iq1_s"], [20])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PASTED, {}, r"^rows .*DataFrame.*str"),
        (vklab.read_bench("| model | test | t/s |\n|-|-|-|\n| m | tg128 | 10 ± 1 |"), {}, r"^rows .*no MoE shape"),
        (vklab.read_bench(PASTED).assign(tokens=1.5), {}, r"'tokens' .*rows.*whole numbers.*1\.5"),
        (vklab.read_bench(PASTED), {"engine": "torch"}, "engine must be"),
        (vklab.read_bench(PASTED), {"variant": "best"}, "variant must be"),
        (vklab.read_bench(PASTED), {"engine": "ggml", "variant": "naive"}, "vklab engine only"),
    ],
    ids=range(6),
)
def test_bad_arguments(device, rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vklab.rerun(rows, device=device, **options)
