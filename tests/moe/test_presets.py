import re

import pytest

from vklab import preset
from vklab.moe.presets import PRESETS

# MoE layers, and the billions of parameters that the makers publish: in all, and active for a token.
PUBLISHED = {
    "granite-1b": (24, 1.3, 0.4),
    "granite-3b": (32, 3.3, 0.8),
    "gpt-oss-20b": (24, 21, 3.6),
    "gpt-oss-120b": (36, 117, 5.1),
    "qwen3-30b": (48, 30.5, 3.3),
    "qwen3.5-35b": (40, 35, 3),
    "qwen3.6-35b": (40, 35, 3),
    "qwen3-next-80b": (48, 80, 3),
    "deepseek-v3": (58, 671, 37),
    "deepseek-v4-flash": (43, 284, 13),
    "glm-4.5-air": (45, 106, 12),
    "llama-4-scout": (48, 109, 17),
    "mixtral-8x7b": (32, 46.7, 12.9),
    "olmoe-1b-7b": (16, 6.9, 1.3),
}


@pytest.mark.parametrize("name", PRESETS)
def test_experts_make_up_most_of_the_published_size(name):
    spec, (layers, total, active) = preset(name), PUBLISHED[name]
    billions_per_expert = layers * 3 * spec.d_model * spec.d_ff / 1e9
    assert 0.88 < spec.experts * billions_per_expert / total < 1
    assert 0.3 < spec.top_k * billions_per_expert / active < 0.9


@pytest.mark.parametrize("name", PRESETS)
def test_one_change_sets_the_format_of_all_three_matrices(name):
    assert preset(name, weights="f16").formats == ("f16",) * 3


def test_names_are_short_and_lower_case():
    assert all(re.fullmatch(r"[a-z0-9.-]{1,20}", name) and spec.name == name for name, spec in PRESETS.items())


def test_unknown_name_lists_the_presets():
    with pytest.raises(ValueError, match=r"^name .*granite-1b, .*'kimi-k2'"):
        preset("kimi-k2")


def test_changes_are_checked():
    with pytest.raises(ValueError, match=r"d_ff .*multiple of 256.*q4_k"):
        preset("glm-4.5-air", weights="q4_k")
