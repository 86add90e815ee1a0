"""A wrapped llama.cpp computes what its CPU backend does, whether vklab takes a block or leaves it."""

import re

import pytest

from tests.helpers import SHADERS
from tests.llamacpp.wrap.small_models import ARCHITECTURES, EXPERTS, write_lora, write_model
from vklab.models.families import BY_ARCHITECTURE
from vklab.moe.formats import FORMATS

pytestmark = pytest.mark.slow

# Both sides are exact but for rounding. One token that gets one wrong expert gives about 5e-4.
DIVERGENCE = 1e-4
# With its state on the CPU, a delta net crashes llama.cpp's Vulkan backend, wrapped or not.
DELTA_NETS = ("glm5-next", "kimi-linear", "qwen35moe", "qwen3next", "qwen4exp")
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_VALIDATE_SYNC": "1",
    "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
    "VK_LAYER_ENABLE_MESSAGE_LIMIT": "0",
    "VK_LOADER_DEBUG": "layer",
    "GGML_VK_DEBUG_MARKERS": "1",  # ggml then names its pipelines
}


def summaries(output):
    return re.findall(r"vklab: took .*", output)


def patched(folder, *lines):
    """The environment in which the wrapped program's Python runs these lines first."""
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": str(folder)}


def assert_same_meaning(quality, summary):
    (line,) = summaries(quality.stderr)
    assert re.search(summary, line), line
    assert quality.perplexity_ratio == pytest.approx(1, abs=0.005)
    assert quality.divergence < DIVERGENCE


@pytest.mark.parametrize("architecture", sorted({*BY_ARCHITECTURE, *ARCHITECTURES}))
def test_the_blocks_of_each_family_are_taken(llama, tmp_path, architecture):
    blocks = 4 if architecture == "llama4" else 2  # its two kinds of attention repeat after four
    model = write_model(tmp_path / "model.gguf", architecture, formats=[("f32",) * 3] * blocks)
    options = ["--kv-offload"] if architecture in DELTA_NETS else []
    assert_same_meaning(llama.quality(model, *options), f"took {blocks} of {blocks}")


def test_a_hash_routed_block_is_left(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", "deepseek4", settings={"hash_layer_count": 1})
    assert_same_meaning(llama.quality(model), "took 1 of 2.*hash routing")


def test_a_block_without_tokens_is_not_given_back(llama, tmp_path):
    """The last block gets none in all but a prompt's last batch. With groups, it then has other nodes too."""
    model = write_model(tmp_path / "model.gguf", "glm4moe")
    result = llama.run("llama-bench", "-m", model, "-p", 6, "-ub", 2, "-n", 0, "-r", 1, "-t", 1)
    assert summaries(result.stderr) == ["vklab: took 2 of 2 MoE blocks"]


def test_split_files_with_padded_widths_and_another_k(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", d_model=96, d_ff=40, split_max_tensors=5)
    quality = llama.quality(model, "--override-kv", "llama.expert_used_count=int:5", env={"LLAMA_ARG_MMAP": "0"})
    assert_same_meaning(quality, "took 2 of 2")


def test_a_model_so_large_that_several_processes_repack_it(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", d_model=1024, d_ff=2816)  # 528 MiB of experts
    assert_same_meaning(llama.quality(model, "--chunks", 1), "took 2 of 2")


@pytest.mark.parametrize("architecture", ["gpt-oss", "gemma4"])  # with biases; with a router that has its own input
def test_ggmls_buffers_are_reached_by_address_as_on_nvidias_gpus(llama, tmp_path, architecture):
    env = patched(tmp_path, "from vklab.gpu.capabilities import Capabilities", "Capabilities.prefers_addresses = True")
    model = write_model(tmp_path / "model.gguf", architecture)
    assert_same_meaning(llama.quality(model, env=env), "took 2 of 2")


def test_the_start_on_a_gpu_lays_out_every_batch_ahead(llama, tmp_path):
    """The wrapped program treats lavapipe as a GPU, and fails if it must lay out a batch after loading."""
    env = patched(
        tmp_path,
        "from vklab.gpu.capabilities import Capabilities",
        "from vklab.llamacpp.wrap.kernels import Kind",
        "Capabilities.on_cpu = False",
        "del Kind._new_template",
    )
    model = write_model(tmp_path / "model.gguf")
    assert_same_meaning(llama.quality(model, env=env), "took 2 of 2")


def test_experts_too_large_for_the_shaders_are_left(llama, tmp_path):
    """The wrapped program takes each of their tensors for one of 5 GiB."""
    env = patched(
        tmp_path,
        "from vklab.llamacpp.wrap import kernels",
        "sizes = kernels.expert_sizes",
        "kernels.expert_sizes = lambda spec: dict.fromkeys(sizes(spec), 5 << 30)",
    )
    model = write_model(tmp_path / "model.gguf")
    assert_same_meaning(llama.quality(model, env=env), "took 0 of 2.*5,368,709,120 bytes")


def test_every_format_passes_its_check_in_place(llama, tmp_path):
    names = list(FORMATS)
    formats = [names[first : first + 3] for first in range(0, len(names), 3)]
    model = write_model(tmp_path / "model.gguf", formats=formats, d_model=256, d_ff=256)
    result = llama.run("llama-bench", "-m", model, "-p", 0, "-n", 1, "-r", 1, "-t", 1, wrap=["--variant", "naive"])
    assert summaries(result.stderr) == [f"vklab: took {len(formats)} of {len(formats)} MoE blocks"]


def test_quantized_experts_are_as_close_to_the_cpu_as_llama_cpps_own(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", formats=[("q8_0",) * 3])
    ours = llama.quality(model)
    stock = llama.quality(model, wrap=None)
    assert "took 1 of 1" in ours.stderr
    assert ours.perplexity_ratio == pytest.approx(1, abs=0.005)
    assert ours.divergence <= stock.divergence + 1e-6  # both are near 2e-5, mostly from the CPU's own rounding


@pytest.mark.parametrize(
    ("tensor", "rows", "experts"), [("blk.0.ffn_up_exps.weight", 64, [8]), ("blk.0.ffn_gate_inp.weight", 8, [])]
)
def test_a_block_with_a_lora_gets_its_experts_back(llama, tmp_path, tensor, rows, experts):
    model = write_model(tmp_path / "model.gguf")
    lora = write_lora(tmp_path / "lora.gguf", tensor, rows, 64, experts)
    assert_same_meaning(llama.quality(model, "--lora", lora), "took 1 of 2.*LoRA")


def test_experts_on_the_cpu_stay_there(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf")
    assert_same_meaning(llama.quality(model, "-ncmoe", 1), "took 1 of 2.*on the CPU")


def test_a_model_that_fits_only_in_ggmls_layout_still_runs(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", d_model=256, d_ff=256)
    tensor_bytes = str(4 * EXPERTS * 256 * 256)
    limits = {"GGML_VK_FORCE_MAX_BUFFER_SIZE": tensor_bytes, "GGML_VK_SUBALLOCATION_BLOCK_SIZE": tensor_bytes}
    assert_same_meaning(llama.quality(model, env=limits), "took 0 of 2.*no room")


def test_an_unknown_format_is_left(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", formats=[("f16", "f16", "iq1_s"), ("f16",) * 3], d_ff=256)
    result = llama.run("llama-bench", "-m", model, "-p", 0, "-n", 1, "-r", 1, "-t", 1)
    assert re.search("took 1 of 2.*iq1_s", result.stderr)


def test_a_program_that_watches_the_graph_keeps_every_node(llama, tmp_path):
    if not (llama.folder / "llama-eval-callback").exists():
        pytest.skip("this build has no llama-eval-callback")
    model = write_model(tmp_path / "model.gguf")
    result = llama.run("llama-eval-callback", "-m", model, "-p", "a", "-t", 1, "-fa", "off")
    assert re.search("took 0 of 2.*callback", result.stderr)
    assert "ffn_moe_down" in result.stdout + result.stderr


def test_a_variant_by_name(llama, tmp_path):
    model = write_model(tmp_path / "model.gguf", "gemma4", formats=[("f16",) * 3] * 2)
    assert_same_meaning(llama.quality(model, wrap=["--variant", "tiled_f16"]), "took 2 of 2")


def test_a_users_own_kernel_runs_in_the_whole_model(llama, tmp_path):
    shader = tmp_path / "mine.comp"
    shader.write_text((SHADERS / "matvec" / "plain.comp").read_text())
    options = ["--shader", shader, "--layout", "f32", "--grid", "rows / 64, tokens * top_k"]
    model = write_model(tmp_path / "model.gguf")
    assert_same_meaning(llama.quality(model, wrap=options), "took 2 of 2")


def test_a_shader_that_is_wrong_only_on_this_model_is_left(llama, tmp_path):
    """It passes the check before the start, which has rows of four steps."""
    source = (SHADERS / "matvec" / "naive.comp").read_text()
    shader = tmp_path / "mine.comp"
    shader.write_text(source.replace("void main() {", "void main() {\n    if (STEPS == 1) return;"))
    model = write_model(tmp_path / "model.gguf")
    quality = llama.quality(model, wrap=["--shader", shader, "--from", "naive"])
    assert_same_meaning(quality, "took 0 of 2.*mine.comp failed its check")


def test_the_validation_layer_finds_nothing_of_ours(llama, tmp_path):
    """It finds hazards in some of ggml's own pipelines, with or without vklab."""
    model = write_model(tmp_path / "model.gguf", "gpt-oss")
    arguments = ["-m", model, "-p", "40,9", "-n", 2, "-r", 2, "-t", 1]

    def messages(wrap):
        result = llama.run("llama-bench", *arguments, wrap=wrap, env=VALIDATION)
        assert re.search("Insert.* layer.*VK_LAYER_KHRONOS_validation", result.stderr)
        assert bool(summaries(result.stderr)) == (wrap is not None)
        texts = re.split(r"Validation (?:Error|Warning): ", result.stdout + result.stderr)[1:]
        return {(text.split()[1], *re.findall(r"VkPipeline \w+(\[\w+\]|)", text)) for text in texts}

    ours = messages(wrap=())
    assert not ours or ours <= messages(wrap=None)
