"""A small random model of each family in docs/models.md."""

import transformers

SMALL = dict(hidden_size=64, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=4, num_experts_per_tok=3)
SMALL |= dict(vocab_size=32, pad_token_id=0, bos_token_id=1, eos_token_id=2)
PLAIN = dict(num_local_experts=8, intermediate_size=96)
QWEN = dict(num_experts=8, moe_intermediate_size=96, intermediate_size=32)
ROUTED = dict(n_routed_experts=16, moe_intermediate_size=96, routed_scaling_factor=2.25)
GROUPED = ROUTED | dict(n_group=4, topk_group=2, first_k_dense_replace=1, intermediate_size=32)
LINEAR_ATTENTION = dict(linear_num_key_heads=2, linear_num_value_heads=2, head_dim=16)
LATENT_ATTENTION = dict(q_lora_rank=16, kv_lora_rank=16)
V4_ATTENTION = dict(q_lora_rank=16, o_lora_rank=16, o_groups=2, head_dim=128, index_n_heads=2, num_key_value_heads=1)
LLAMA_4 = PLAIN | dict(interleave_moe_layer_step=2, intermediate_size_mlp=32, head_dim=16)
LFM2 = QWEN | dict(num_dense_layers=1, layer_types=["conv", "full_attention", "conv"])
GEMMA_4 = QWEN | dict(
    enable_moe_block=True, top_k_experts=3, head_dim=16, global_head_dim=16, hidden_size_per_layer_input=0
)
NEMOTRON = GROUPED | dict(hybrid_override_pattern="*E-", moe_shared_expert_intermediate_size=32, head_dim=16)
QWEN_4 = QWEN | LINEAR_ATTENTION | dict(shared_expert_intermediate_size=32)
GLM_5_NEXT = GROUPED | LATENT_ATTENTION | dict(swiglu_limit=1.5, mlp_layer_types=["dense", "sparse", "sparse"])
GLM_5_NEXT |= dict(linear_head_dim=16, linear_num_heads=2)
SMALL_MROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])
QWEN_VISION = dict(depth=1, hidden_size=32, num_heads=2, out_hidden_size=64)
TOWERS = [
    ("qwen3_vl_moe", QWEN | dict(head_dim=16), QWEN_VISION),
    ("qwen3_vl_moe", QWEN | dict(head_dim=16, moe_intermediate_size=32), QWEN_VISION),  # gate and up make a square
    ("qwen3_5_moe", QWEN | LINEAR_ATTENTION, QWEN_VISION),
    ("qwen4_exp", QWEN_4, QWEN_VISION),
    ("qwen4_moe", QWEN_4 | dict(norm_topk_prob=False), QWEN_VISION),
    ("glm4v_moe", GROUPED | dict(head_dim=16, rope_parameters=SMALL_MROPE), QWEN_VISION),
    ("glm5_next", GLM_5_NEXT, QWEN_VISION),
    ("llama4", LLAMA_4, dict(num_hidden_layers=2, hidden_size=32, projector_input_dim=32, projector_output_dim=32)),
]
CASES = [
    ("granitemoe", PLAIN),
    ("mixtral", PLAIN),
    ("olmoe", dict(num_experts=8, intermediate_size=96)),
    ("olmoe", dict(num_experts=8, intermediate_size=96, norm_topk_prob=True)),
    ("qwen3_moe", QWEN),
    ("qwen3_moe", QWEN | dict(norm_topk_prob=True, decoder_sparse_step=2)),
    ("qwen3_next", QWEN | LINEAR_ATTENTION | dict(mlp_only_layers=[2])),
    ("qwen3_5_moe_text", QWEN | LINEAR_ATTENTION),
    ("gpt_oss", PLAIN | dict(swiglu_limit=1.5, swiglu_alpha=1.3)),
    ("gpt_oss", PLAIN | dict(intermediate_size=64)),  # square, as in the real model: a missed transpose still fits
    ("deepseek_v3", GROUPED | LATENT_ATTENTION),
    ("deepseek_v3", GROUPED | LATENT_ATTENTION | dict(norm_topk_prob=False, n_group=1, topk_group=1)),
    ("deepseek_v4", ROUTED | V4_ATTENTION | dict(swiglu_limit=1.5, num_hash_layers=1)),
    ("glm4_moe", GROUPED),
    ("solar_open", ROUTED | dict(n_group=4, topk_group=2)),
    ("exaone_moe", QWEN | dict(n_group=2, topk_group=1)),
    ("mistral4", GROUPED | LATENT_ATTENTION),
    ("mistral4", GROUPED | LATENT_ATTENTION | dict(norm_topk_prob=False, n_group=1, topk_group=1)),
    ("glm4_moe_lite", GROUPED | LATENT_ATTENTION),
    ("glm_moe_dsa", GROUPED | LATENT_ATTENTION),
    ("deepseek_v32", GROUPED | LATENT_ATTENTION),
    ("deepseek_v2", GROUPED | LATENT_ATTENTION),
    ("deepseek_v2", GROUPED | LATENT_ATTENTION | dict(topk_method="group_limited_greedy")),
    ("gemma4_text", GEMMA_4),
    ("nemotron_h", NEMOTRON),
    ("kimi_linear", GROUPED | LATENT_ATTENTION | dict(num_local_experts=16, linear_head_dim=16, linear_num_heads=2)),
    ("mimo_v2_flash", GROUPED | dict(num_key_value_heads=2)),
    ("minimax_m2", PLAIN),
    ("qwen2_moe", QWEN | dict(shared_expert_intermediate_size=32, mlp_only_layers=[0])),
    ("granitemoehybrid", PLAIN | dict(shared_intermediate_size=32, layer_types=["attention"] * 3, mamba_n_heads=4)),
    ("lfm2_moe", LFM2 | dict(routed_scaling_factor=1.5)),
    ("lfm2_moe", LFM2 | dict(use_expert_bias=False, norm_topk_prob=False)),
    ("ernie4_5_moe", dict(moe_num_experts=8, moe_intermediate_size=96, intermediate_size=32, moe_layer_end_index=1)),
    ("hunyuan_v1_moe", dict(num_experts=8, intermediate_size=96, head_dim=16)),
    ("llama4_text", LLAMA_4),
    ("llama4_text", LLAMA_4 | dict(num_experts_per_tok=1)),
]


def language_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    if model_type == "mistral4":  # AutoModelForCausalLM does not list it
        return transformers.Mistral4ForCausalLM(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def beside_a_tower(model_type, text, vision):
    vision = vision | dict(intermediate_size=32)
    config = transformers.AutoConfig.for_model(model_type, text_config=SMALL | text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


def qwen3_omni():
    audio = dict(encoder_layers=1, d_model=32, encoder_attention_heads=2, encoder_ffn_dim=32, downsample_hidden_size=8)
    vision = QWEN_VISION | dict(intermediate_size=32)
    thinker = dict(text_config=SMALL | QWEN | dict(head_dim=16), vision_config=vision, audio_config=audio)
    config = transformers.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    return transformers.Qwen3OmniMoeForConditionalGeneration(config)
