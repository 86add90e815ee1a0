"""ggml's runner, called directly: each layout and family against float64, and its fusions."""

import ctypes
import os
import re
import shutil
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import vklab
from tests.specs import PLAIN, SPECS
from vklab import Ggml, MoESpec, Unsupported
from vklab.bench.child import Child
from vklab.bench.sizes import Method
from vklab.gpu.capabilities import Capabilities
from vklab.llamacpp import runner
from vklab.moe import accuracy, reference
from vklab.moe.formats import FORMATS
from vklab.moe.routing import make_inputs, make_routers
from vklab.moe.weights import random_weights

# ggml may round activations to 8 bits and sum in f16.
TOLERANCE = 2e-2


def start_engine(device_name, folder=None):
    index = vklab.open_device().index  # ggml crashes on an old lavapipe, which may come first
    device = SimpleNamespace(name=device_name, capabilities=Capabilities(device_name), index=index, validate=False)
    return Ggml(folder).open(device, Method())


def result_of(peer, *request):
    variant = peer.ask(*request)
    assert peer.ask("run") > 0
    output = peer.ask("read")
    return output.values, output.ids, variant


def problem(spec, tokens, layers=3):
    routers = make_routers(spec, "uniform", layers, seed=0)
    weights = replace(random_weights(spec), router=routers[0])
    if spec.selection_bias:  # large enough to change the choice
        weights = replace(weights, selection_bias=np.linspace(-0.2, 0.2, spec.experts, dtype=np.float32))
    return weights, routers, make_inputs(spec, "uniform", routers[0], tokens, seed=0)


def assert_right(weights, x, y, ids):
    assert (y.dtype, y.shape, ids.shape) == (np.float32, x.shape, (len(x), weights.spec.top_k))
    assert not accuracy.routing_fault(weights.spec, reference.router_logits(weights, x), weights.selection_bias, ids)
    assert not accuracy.judge(y - x, reference.layer(weights, x, ids), TOLERANCE).fault


@pytest.fixture(scope="module")
def libraries():
    try:
        return Ggml().libraries()
    except Unsupported as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def device_name(libraries):
    """Another device is never taken in place of the named one, and the refusal names the one that there is."""
    with pytest.raises(Unsupported, match="where vklab has 'Voodoo2'") as refusal:
        start_engine("Voodoo2").ask("describe")
    return re.search("finds '(.*?)'", str(refusal.value))[1]


@pytest.fixture(scope="module")
def ggml(device_name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGML_VK_PERF_LOGGER", "1")
        peer = start_engine(device_name)
    with closing(peer):
        yield peer


def logged_operations(peer):
    """What GGML_VK_PERF_LOGGER printed for the latest run."""
    return peer.child.output().split("Vulkan Timings:")[-1]


def prepare_as(peer, layout, x):
    y, ids, variant = result_of(peer, "prepare_layer", x, True, [layout])
    assert variant.startswith(layout)
    return y, ids


@pytest.mark.parametrize("name", SPECS)
def test_ggml_computes_the_layer_in_both_layouts(ggml, name):
    weights, routers, x = problem(SPECS[name], 6)
    ggml.ask("load_layer", weights, routers, 2)
    for layout in ("separate", "merged") if weights.spec.has_gate else ("separate",):
        for tokens in (1, 6):
            assert_right(weights, x[:tokens], *prepare_as(ggml, layout, x[:tokens]))


@pytest.mark.slow
def test_ggml_picks_a_layout_for_each_batch_and_runs_it(ggml, device_name):
    weights, routers, x = problem(PLAIN, 20)
    ggml.ask("load_layer", weights, routers, 2)
    for tokens in (20, 2):
        y, ids, variant = result_of(ggml, "prepare_layer", x[:tokens])  # read after many runs from the same x
        assert_right(weights, x[:tokens], y, ids)
        assert variant in ("separate gate and up", "merged gate and up") and ggml.ask("run") > 0
    assert re.fullmatch(f"ggml .* on {re.escape(device_name)} .*fp16: .*", ggml.ask("describe"))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (replace(PLAIN, up_weights="f16", down_weights="mxfp4"), "formats differ"),
        (MoESpec(5, 2, 50, 21, "f32"), "misaligned"),
    ],
)
@pytest.mark.slow
def test_ggml_says_why_it_did_not_merge(ggml, spec, reason):
    weights, routers, x = problem(spec, 2, layers=1)
    ggml.ask("load_layer", weights, routers, 1)
    y, ids, variant = result_of(ggml, "prepare_layer", x)
    assert_right(weights, x, y, ids)
    assert variant.startswith("separate") and reason in variant


@pytest.mark.parametrize(
    ("name", "tokens", "fusions"),
    [
        ("plain", 1, ["TOPK_MOE_EARLY_SOFTMAX_NORM", "MUL_MAT_ID_MUL"]),
        ("plain", 6, ["TOPK_MOE_EARLY_SOFTMAX_NORM"]),
        ("gpt-oss", 1, ["MUL_MAT_ADD", "TOPK_MOE_LATE_SOFTMAX", "MUL_MAT_ID_ADD_ID_MUL"]),
        ("gpt-oss", 6, ["TOPK_MOE_LATE_SOFTMAX"]),
        ("sigmoid", 6, ["TOPK_MOE_SIGMOID_NORM_BIAS"]),
    ],
)
def test_ggml_fuses_in_every_layer(ggml, name, tokens, fusions):
    weights, routers, x = problem(SPECS[name], tokens, layers=32)
    ggml.ask("load_layer", weights, routers, 2)
    for layout in ("separate", "merged"):
        prepare_as(ggml, layout, x)
        log = logged_operations(ggml)
        for fusion in (*fusions, "MULTI_ADD"):
            assert re.search(rf"^{fusion} .*: 32 x", log, re.MULTILINE), log
        assert "GET_ROWS" not in log


def test_ggml_clamps_in_one_operation_where_its_build_can(ggml, libraries):
    weights, routers, x = problem(SPECS["clamped"], 2, layers=1)
    ggml.ask("load_layer", replace(weights, spec=replace(weights.spec, renormalize=False)), routers, 1)
    prepare_as(ggml, "separate", x)
    has_own_operation = b"ggml_swiglu_clamp\0" in libraries[0].read_bytes()
    assert bool(re.search("^CLAMP", logged_operations(ggml), re.MULTILINE)) != has_own_operation


def test_ggml_ranks_llama_4s_experts_by_their_logits(ggml):
    weights, _, x = problem(SPECS["llama-4"], 3, layers=1)
    router = np.outer(np.linspace(30, 45, 16), np.ones(64) / 64).astype(np.float32)  # every sigmoid rounds to 1
    ggml.ask("load_layer", replace(weights, router=router), [router], 1)
    _, ids = prepare_as(ggml, "separate", np.ones_like(x))
    assert ids.tolist() == [[15]] * 3


def test_the_backend_gets_to_optimize_the_graph(libraries):
    """The experts' scales do not depend on their products, so graph_optimize moves them forward."""
    spec = replace(PLAIN, expert_scale=True)
    engines = [Ggml(), Ggml(env={"GGML_VK_DISABLE_GRAPH_OPTIMIZE": "1"})]
    optimized, as_built = (list(vklab.profile(spec, engine=engine)["pipeline"]) for engine in engines)
    assert optimized != as_built


class Spy(runner.GgmlRunner):
    """In the child process, it notes what each layer of a submission is given."""

    def look_inside(self, weights, routers, x, chained):
        add_layer = runner.add_layer
        inputs, downs, ys = [], [], []

        def add_and_note(graph, spec, router, gate_up, down, x, residual):
            y, ids = add_layer(graph, spec, router, gate_up, down, x, residual)
            inputs.append(x)
            downs.append(down.matrices)
            ys.append(y)
            return y, ids

        runner.add_layer = add_and_note
        self.load_layer(weights, routers, 3)
        self.prepare_layer(x, chained, ["separate"])
        self.run()
        base = ctypes.CDLL(self._setup.libraries[0])
        get_data = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("ggml_get_data", base))
        return SimpleNamespace(
            inputs=[self._backend.read(each, np.float32)[0, 0] for each in inputs],
            last_y=self._backend.read(ys[-1], np.float32)[0, 0],
            copies=[downs.index(down) for down in downs],
            addresses=set(map(get_data, ys)),
        )


def look_inside(libraries, *arguments):
    with Child(Spy, runner.RunnerSetup(libraries), env={"GGML_VK_VISIBLE_DEVICES": "0"}) as child:
        return child.call("look_inside", *arguments)


def test_the_ggml_chain_is_dependent_cycles_its_copies_and_reuses_scratch(libraries):
    weights, routers, x = problem(PLAIN, 3, layers=32)
    seen = look_inside(libraries, weights, routers, x, True)
    expected = x
    for router in routers:
        expected = expected + reference.layer(replace(weights, router=router), expected)
    assert not accuracy.judge(seen.last_y - x, expected - x, TOLERANCE).fault
    assert seen.copies == [layer % 3 for layer in range(32)]
    assert len(seen.addresses) < 32


def test_layers_that_are_not_chained_never_get_the_input_of_the_one_before(libraries):
    weights, routers, x = problem(PLAIN, 3, layers=3)
    seen = look_inside(libraries, weights, routers, x, False)
    assert [np.array_equal(each, x) for each in seen.inputs] == [True, False, True]
    assert not accuracy.judge(seen.last_y, reference.layer(replace(weights, router=routers[2]), x), TOLERANCE).fault


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_ggml_mul_mat_id(ggml, format):
    rng, matrices = np.random.default_rng(0), random_weights(MoESpec(4, 2, 256, 256, format)).gate
    ids = [rng.random((3, 4)).argsort()[:, :2] for _ in range(3)]
    ggml.ask("load_mul_mat_id", matrices, 2)
    for x in (rng.standard_normal((3, 256)), rng.standard_normal((3, 2, 256))):
        y, _, _ = result_of(ggml, "prepare_mul_mat_id", x, np.array(ids, np.int32))
        assert not accuracy.judge(y, reference.mul_mat_id(matrices, x, ids[0]), TOLERANCE).fault
    ggml.ask("run")
    assert re.search(r"MUL_MAT_ID.*: 3 x", logged_operations(ggml))


def test_an_operation_beyond_the_backend_is_unsupported(device_name, monkeypatch):
    monkeypatch.setenv("GGML_VK_FORCE_MAX_BUFFER_SIZE", str(1 << 20))
    weights, routers, x = problem(PLAIN, 2048)
    with closing(start_engine(device_name)) as peer:
        peer.ask("load_layer", weights, routers, 1)
        with pytest.raises(Unsupported, match=r"not support.* MUL_MAT_ID"):
            result_of(peer, "prepare_layer", x)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_folder_supplies_its_own_libraries(libraries, device_name, tmp_path, monkeypatch):
    copies = {shutil.copy(library, tmp_path) for library in {*libraries, *Ggml(backend="cpu").libraries()}}
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{libraries[0].parent}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    with closing(start_engine(device_name, tmp_path)) as peer:
        peer.ask("describe")
        maps = Path(f"/proc/{peer.child._process.pid}/maps").read_text()
    assert set(re.findall(r"/.*libggml.*", maps)) == copies


def test_a_missing_ggml_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VKLAB_GGML_DIR", str(tmp_path))
    with pytest.raises(Unsupported, match=r"libggml-base.*conda-forge's llama\.cpp"):
        start_engine("any")
    for name in ("libggml-base.so", "libggml-vulkan.so"):
        (tmp_path / name).write_text("not a library")
    with pytest.raises(Unsupported, match=r"cannot be used.*VKLAB_GGML_DIR"):
        start_engine("any").ask("describe")


@pytest.mark.parametrize("op", ["layer", "mul_mat_id", "topk_moe"])
@pytest.mark.slow
def test_ggml_is_judged_again_on_another_input_after_its_timing(device, libraries, ignore_new_inputs, op):
    layer = vklab.MoELayer.random(PLAIN, device=device)
    assert vklab.measure(layer, 2, engine="ggml", op=op, quick=True).status == "ok"
    # As if it had kept its last answer.
    ignore_new_inputs()
    row = vklab.measure(PLAIN, 2, engine="ggml", op=op, quick=True, device=device)
    assert row.status == "wrong" and "on another input" in row.reason


def test_a_ggml_that_hangs_is_stopped(device, libraries, monkeypatch):
    def hang(*_, **__):
        time.sleep(600)

    monkeypatch.setattr("vklab.llamacpp.engine.WatchedRunner", hang)
    row = vklab.measure(PLAIN, engine=Ggml(time_limit_s=0.5), quick=True, device=device)
    assert row.status == "failed" and "stopped after 0.5 s" in row.reason
