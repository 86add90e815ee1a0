"""Safetensors models: in a folder, on a hub that the test serves, and on the real one."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from vklab import MoELayer, Unsupported, load_spec, preset, quantize
from vklab.models import load_layer

EXPERTS, D_MODEL, D_FF = 12, 64, 96
RNG = np.random.default_rng(0)
ROUTER = RNG.standard_normal((EXPERTS, D_MODEL)).astype(np.float16)
GATE, UP = RNG.standard_normal((2, EXPERTS, D_FF, D_MODEL)).astype(np.float16)
DOWN = RNG.standard_normal((EXPERTS, D_MODEL, D_FF)).astype(np.float16)
MERGED = np.concatenate([GATE, UP], axis=1)
BIASES = {
    "router.bias": RNG.standard_normal(EXPERTS, np.float32),
    "experts.gate_up_proj_bias": RNG.standard_normal((EXPERTS, 2 * D_FF), np.float32),
    "experts.down_proj_bias": RNG.standard_normal((EXPERTS, D_MODEL), np.float32),
}
DTYPES = {"float32": "F32", "float16": "F16", "uint16": "BF16", "uint8": "U8", "int8": "F8_E4M3"}


def per_expert(*names):
    matrices = dict(zip(names, (GATE, UP, DOWN), strict=True))
    tensors = {f"experts.{i}.{name}.weight": matrix for name in names for i, matrix in enumerate(matrices[name])}
    return tensors | {"gate.weight": ROUTER}


def stacked(gate_up, down):
    return {"router.weight": ROUTER, "experts.gate_up_proj": gate_up, "experts.down_proj": down}


MIXTRAL = per_expert("w1", "w3", "w2")
GRANITE = {"router.layer.weight": ROUTER, "input_linear.weight": MERGED, "output_linear.weight": DOWN}


def write_file(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write(folder, block, model_type="mixtral", prefix="model.layers.{}.block_sparse_moe.", shards=1):
    """`block` is layer 1. Layer 11 has the same tensors, zeroed."""
    config = dict(model_type=model_type, num_hidden_layers=12, num_local_experts=EXPERTS, num_experts_per_tok=2)
    (folder / "config.json").write_text(json.dumps(config | dict(hidden_size=D_MODEL, intermediate_size=D_FF)))
    tensors = {prefix.format(1) + name: array for name, array in block.items()}
    tensors |= {prefix.format(11) + name: np.zeros_like(array) for name, array in block.items()}
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else []
    places = {name: files[i * shards // len(tensors)] for i, name in enumerate(tensors)} if files else {}
    for file in files or ["model.safetensors"]:
        write_file(folder / file, {name: array for name, array in tensors.items() if places.get(name, file) == file})
    if files:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def assert_matrices(layer, format="f16", expected=(GATE, UP, DOWN)):
    weights = layer.weights
    assert weights.spec.formats == (format,) * 3
    np.testing.assert_array_equal(weights.router, ROUTER.astype(np.float32), strict=True)
    for matrices, values in zip((weights.gate, weights.up, weights.down), expected, strict=True):
        np.testing.assert_array_equal(matrices.dequantize(), values)


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize(
    ("model_type", "prefix", "block"),
    [
        ("mixtral", "model.layers.{}.block_sparse_moe.", MIXTRAL),
        ("granitemoe", "model.layers.{}.block_sparse_moe.", GRANITE),
        ("mixtral", "thinker.model.layers.{}.mlp.", MIXTRAL),
        ("olmoe", "layers.{}.mlp.", per_expert("gate_proj", "up_proj", "down_proj")),
        ("olmoe", "model.language_model.layers.{}.mlp.", stacked(MERGED, DOWN) | {"shared_expert.weight": ROUTER}),
        ("llama4", "language_model.model.layers.{}.feed_forward.", stacked(MERGED.mT, DOWN.mT)),
        ("llama4", "model.layers.{}.feed_forward.", per_expert("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_layouts(tmp_path, model_type, prefix, block, shards):
    assert_matrices(MoELayer.load(write(tmp_path, block, model_type, prefix, shards), 1))


def test_a_layer_loads_with_another_top_k_and_format(tmp_path, device):
    layer = MoELayer.load(write(tmp_path, MIXTRAL), 1, top_k=5, weights="q4_0", device=device)
    assert_matrices(layer, "q4_0", [quantize(matrices, "q4_0").dequantize() for matrices in (GATE, UP, DOWN)])
    ids, _ = layer.route(ROUTER[:2])
    assert ids.shape == (2, 5)
    assert_matrices(MoELayer.load(tmp_path, 1, top_k=1, device=device))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top_k": 13}, r"top_k .* 1 to 12\b.* 13"),
        ({"weights": "q4"}, r"^weights .*q4_0.*'q4'"),
        ({"weights": "q4_k"}, r"d_model .*multiple of 256"),
        ({"weights": "iq4_nl"}, r"no encoder.*iq4_nl"),
    ],
)
def test_a_top_k_or_format_that_does_not_suit_the_layer(tmp_path, device, changes, words):
    with pytest.raises(ValueError, match=words):
        MoELayer.load(write(tmp_path, MIXTRAL), 1, device=device, **changes)


def test_bf16_stays_bf16(tmp_path):
    merged, down = (array.astype(np.float32).view(np.uint32) >> 16 for array in (MERGED, DOWN))
    layer = MoELayer.load(write(tmp_path, stacked(merged.astype(np.uint16), down.astype(np.uint16))), 1)
    assert_matrices(layer, "bf16", [(bits << 16).view(np.float32) for bits in (*np.split(merged, 2, 1), down)])


def test_gpt_oss_interleaves_gate_and_up(tmp_path):
    interleaved = np.stack([GATE, UP], axis=2).reshape(MERGED.shape)
    layer = MoELayer.load(write(tmp_path, stacked(interleaved.mT, DOWN.mT) | BIASES, "gpt_oss"), 1)
    assert_matrices(layer)
    weights = layer.weights
    loaded = weights.router_bias, np.dstack([weights.gate_bias, weights.up_bias]), weights.down_bias
    for bias, stored in zip(loaded, BIASES.values(), strict=True):
        np.testing.assert_array_equal(bias.ravel(), stored.ravel())


def random_mxfp4(shape):
    """Packed codes, scales, and the weights that they stand for."""
    e2m1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    codes = RNG.integers(16, size=(*shape[:2], shape[2] // 32, 32), dtype=np.uint8)
    scales = RNG.integers(115, 135, codes.shape[:3], np.uint8)
    values = e2m1[codes] * 2.0 ** (scales[..., None] - 127.0)
    return codes[..., 0::2] + 16 * codes[..., 1::2], scales, values.reshape(shape)


def test_gpt_oss_mxfp4(tmp_path):
    block, values = BIASES | {"router.weight": ROUTER}, {}
    for name, shape in (("gate_up", MERGED.shape), ("down", DOWN.shape)):
        block[f"experts.{name}_proj_blocks"], block[f"experts.{name}_proj_scales"], values[name] = random_mxfp4(shape)
    expected = values["gate_up"][:, 0::2], values["gate_up"][:, 1::2], values["down"]
    assert_matrices(MoELayer.load(write(tmp_path, block, "gpt_oss"), 1), "mxfp4", expected)


def test_mxfp4_with_a_tensor_for_each_expert(tmp_path):
    block, expected = {"gate.weight": ROUTER}, []
    for name, shape in (("w1", GATE.shape), ("w3", UP.shape), ("w2", DOWN.shape)):
        codes, scales, values = random_mxfp4(shape)
        expected.append(values)
        for i in range(EXPERTS):
            block[f"experts.{i}.{name}.weight"] = codes[i].reshape(shape[1], -1).view(np.int8)
            block[f"experts.{i}.{name}.scale"] = scales[i]
    path = write(tmp_path, block, prefix="layers.{}.ffn.") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"F8_E4M3"', b'"I8"     '))
    assert_matrices(MoELayer.load(tmp_path, 1), "mxfp4", expected)


def test_only_the_layers_shards_are_needed(tmp_path):
    write(tmp_path, MIXTRAL, shards=4)
    (tmp_path / "model-00004-of-00004.safetensors").unlink()
    assert_matrices(MoELayer.load(tmp_path / "model-00002-of-00004.safetensors", 1))
    with pytest.raises(ValueError, match="has no model-00004-of-00004"):
        MoELayer.load(tmp_path, 11)


def test_without_an_index_every_file_is_searched(tmp_path):
    (write(tmp_path, MIXTRAL, shards=4) / "model.safetensors.index.json").unlink()
    (tmp_path / "._model-00001-of-00004.safetensors").write_bytes(b"left by macOS")
    assert_matrices(MoELayer.load(tmp_path, 1))
    (tmp_path / "copy.safetensors").write_bytes((tmp_path / "model-00001-of-00004.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"is in both .*copy"):
        MoELayer.load(tmp_path, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts.0.w1.weight": GATE[0].astype(np.int8)}, "w1.weight .* unknown format f8_e4m3"),
        ({"experts.0.w1.weight_scale_inv": ROUTER}, r"unknown format.*cannot apply .*weight_scale_inv"),
        ({"experts.0.w1.weight": None, "experts.0.w1.scale": ROUTER}, "incomplete.*no gate tensor"),
        ({"experts.12.w1.weight": GATE[0]}, "cannot apply .*experts.12"),
        ({"experts.5.w3.weight": None}, r"incomplete.*experts.5.w3.weight"),
        ({"experts.5.w3.weight": UP[5].astype(np.float32)}, r"experts.5.w3.weight .*f32.*f16"),
        ({"experts.5.w2.weight": DOWN[5].T}, r"has shape \(96, 64\), but .* \(64, 96\)"),
    ],
)
def test_unusable_tensors(tmp_path, changes, message):
    block = {name: array for name, array in (MIXTRAL | changes).items() if array is not None}
    with pytest.raises(ValueError, match=message):
        MoELayer.load(write(tmp_path, block), 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        *((lambda data, size=size: data[:size], "is truncated") for size in (0, 5, 100, 10_000, -1)),
        (lambda data: b"<!doctype html>", "unknown format"),
        (lambda data: b"\xff" * 8 + data[8:], "unknown format"),
        (lambda data: data.replace(b"data_offsets", b"data_offsetz"), "damaged"),
        (lambda data: data.replace(b"[0, 1536]", b"[2, 1536]"), "damaged"),
        (lambda data: data.replace(b"[0, 1536]", b"[2, 1538]"), "damaged: .*router.* and .*input_linear.* overlap"),
    ],
)
def test_spoilt_file(tmp_path, spoil, message):
    path = write(tmp_path, GRANITE) / "model.safetensors"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        MoELayer.load(tmp_path, 1)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ["router.weight", *BIASES])
def test_a_router_or_bias_that_is_not_finite(tmp_path, name, value):
    block = stacked(MERGED.mT, DOWN.mT) | BIASES
    block[name] = block[name].copy()
    block[name].flat[5] = value
    with pytest.raises(ValueError, match=f"{name} .*damaged.*NaN.*infinity"):
        MoELayer.load(write(tmp_path, block, "gpt_oss"), 1)


def set_quantization(folder, section):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": section}))


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, "transform_config"),
        ({"quant_method": "fp_quant", "hadamard_group_size": 32}, "hadamard_group_size"),
        ({"algo_config": [{"name": "x", "online_r1_rotation": True}]}, "online_r1_rotation"),
    ],
)
def test_weights_that_need_a_transform_are_refused(tmp_path, section, named):
    set_quantization(write(tmp_path, GRANITE), section)
    with pytest.raises(ValueError, match=named):
        MoELayer.load(tmp_path, 1)


def test_a_transform_may_be_switched_off_or_have_a_file_of_its_own(tmp_path):
    set_quantization(write(tmp_path, GRANITE), {"transform_config": {}, "transformers_version": "5"})
    (tmp_path / "config_sentence_transformers.json").write_text("{}")
    assert_matrices(MoELayer.load(tmp_path, 1))
    (tmp_path / "hadamard_packing.json").write_text("{}")
    with pytest.raises(ValueError, match=r"hadamard_packing\.json"):
        MoELayer.load(tmp_path, 1)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path.parent))
    write(tmp_path, GRANITE)
    for source in (f"~/{tmp_path.name}", Path("~", tmp_path.name, "config.json")):
        assert_matrices(MoELayer.load(source, 1))
        assert load_spec(source).name == tmp_path.name


def test_weights_in_another_container(tmp_path):
    path = (write(tmp_path, GRANITE) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    for source in (tmp_path, path):
        with pytest.raises(ValueError, match="unknown format"):
            MoELayer.load(source, 1)


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as owner/model, at a commit that changes with its contents."""

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in sorted(self.server.folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        status, headers, body = 200, {"X-Repo-Commit": commit, "ETag": commit}, b""
        if "/owner/model/" not in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            body = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "owner/model", "sha": commit}).encode()
        else:
            body = files[self.path.split("/")[-1]]
            if (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and self.server.ranges:
                status, headers["Content-Range"] = 206, f"bytes {span[1]}-{span[2]}/{len(body)}"
                body = body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(len(body) if "safetensors" in self.path else 0)
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.sent, server.ranges = tmp_path / "model", [], True
        server.folder.mkdir()
        write(server.folder, GRANITE, shards=3)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch(hub, source="owner/model", **variables):
    """The digest of layer 1's down matrices, or the error. The client reads its settings once, on import."""
    script = (
        "import hashlib, sys; from vklab.models import load_layer\n"
        "print(hashlib.sha1(load_layer(sys.argv[1], 1).down.raw).hexdigest())"
    )
    variables |= {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(hub.folder.parent / "home")}
    hub.sent.clear()
    result = subprocess.run([sys.executable, "-c", script, source], env=variables, capture_output=True, text=True)
    return (result.stdout or result.stderr).splitlines()[-1]


@pytest.mark.slow
def test_hub_sends_one_layer_once(hub):
    digest, layer_bytes = hashlib.sha1(DOWN).hexdigest(), ROUTER.nbytes + MERGED.nbytes + DOWN.nbytes
    assert fetch(hub) == digest
    assert layer_bytes < sum(hub.sent) < layer_bytes + 2000
    assert fetch(hub, HF_HUB_OFFLINE="1") == digest

    entries = [path for path in hub.folder.parent.glob("home/assets/**/*") if path.is_file()]
    damaged = min(entries, key=lambda path: abs(path.stat().st_size - DOWN.nbytes))
    damaged.write_bytes(damaged.read_bytes()[:-9] + bytes(9))
    assert fetch(hub, "https://huggingface.co/owner/model") == digest
    assert sum(hub.sent) == DOWN.nbytes

    write(hub.folder, GRANITE | {"output_linear.weight": -DOWN}, shards=3)
    assert fetch(hub) == hashlib.sha1(-DOWN).hexdigest()


@pytest.mark.parametrize("shards", [1, 3])
def test_a_model_in_the_hubs_own_cache_loads_offline(hub, shards):
    cached = hub.folder.parent / "home/hub/models--owner--model"
    commit = 40 * "a"
    (cached / "snapshots" / commit).mkdir(parents=True)
    write(cached / "snapshots" / commit, GRANITE, shards=shards)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert fetch(hub, HF_HUB_OFFLINE="1") == hashlib.sha1(DOWN).hexdigest()
    assert not hub.sent


def test_a_layer_loads_where_it_cannot_be_cached(hub):
    in_the_way = hub.folder / "config.json"
    assert fetch(hub, HF_ASSETS_CACHE=str(in_the_way)) == hashlib.sha1(DOWN).hexdigest()


def test_hub_failures(hub):
    assert re.match(r"ValueError: source 'owner/typo' .*local path.*hub", fetch(hub, "owner/typo"))
    hub.ranges = False
    assert re.search("Unsupported: .*ignores range requests", fetch(hub))


def test_granite_from_the_hub():
    source = "ibm-granite/granite-3.1-1b-a400m-instruct"
    try:
        weights = load_layer(source, layer=3)  # MoELayer.load would also upload its 100 MB
    except Unsupported as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert weights.spec == load_spec(source) == replace(preset("granite-1b", weights="bf16"), name=source.split("/")[1])
    digests = [hashlib.sha256(matrices.raw).hexdigest()[:12] for matrices in (weights.gate, weights.up, weights.down)]
    assert digests == ["be4f1298f124", "cb98f54455b6", "1ef6ad7fc5ee"]  # of the tensors as transformers loads them
