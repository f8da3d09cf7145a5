"""The families that have an adapter, and the options of a config that each adapter knows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import PreTrainedConfig

from attribution.models.families import attention_only, gpt2, gpt_neox, llama
from attribution.models.families.reader import WeightReader
from attribution.models.transformer import Transformer

_SOFTMAX_LAYERS = ("full_attention", "sliding_attention")
_UNLIMITED_CONTEXT = 2048  # BLOOM states none, and was trained on this many tokens
# Sizes, the settings that every adapter reads from the modules, and those that only training uses.
_OF_ALL = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim max_position_embeddings n_positions n_embd n_layer n_head n_inner hidden_act hidden_activation
    activation_function rms_norm_eps layer_norm_eps layer_norm_epsilon rope_parameters attention_bias mlp_bias
    tie_word_embeddings bos_token_id eos_token_id pad_token_id use_cache pretraining_tp initializer_range
    init_std attention_dropout hidden_dropout classifier_dropout resid_dropout embed_dropout dropout layerdrop
    resid_pdrop embd_pdrop attn_pdrop output_router_logits router_aux_loss_coef router_jitter_noise
"""
_WINDOWS = "sliding_window layer_types"
_QWEN = f"{_WINDOWS} use_sliding_window max_window_layers"
_GEMMA = f"{_WINDOWS} query_pre_attn_scalar final_logit_softcapping attn_logit_softcapping"
_GRANITE = "embedding_multiplier logits_scaling residual_multiplier attention_multiplier"
_EXPERTS = "num_experts num_local_experts num_experts_per_tok"
_CAUSAL = {"use_bidirectional_attention": False}


@dataclass(frozen=True)
class Family:
    adapt: Callable[[Any, WeightReader], Transformer]
    options: str = ""  # its own, which may have any value
    only: Mapping[str, object] = field(default_factory=dict)  # those of which the adapter covers one value

    def unknown(self, config: PreTrainedConfig) -> list[str]:
        """The options that the installed transformers has for this family, and the adapter does not know."""
        known = {*_OF_ALL.split(), *self.options.split(), *self.only}
        known |= {option.name for option in fields(PreTrainedConfig)}
        return [option.name for option in fields(config) if option.name not in known]


FAMILIES = {
    "qktrace_attention_only": Family(attention_only.adapt),
    "gpt2": Family(
        gpt2.adapt,
        "scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn add_cross_attention "
        "summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout",
    ),
    "gpt_neox": Family(gpt_neox.adapt, "use_parallel_residual is_decoder"),
    "gpt_neo": Family(gpt2.adapt_neo, "num_layers num_heads attention_types window_size"),
    "gptj": Family(gpt_neox.adapt_gptj, "rotary_dim"),
    "opt": Family(
        gpt2.adapt_opt,
        "ffn_dim enable_bias word_embed_proj_dim",
        {
            "do_layer_norm_before": True,
            "_remove_final_layer_norm": False,
            "layer_norm_elementwise_affine": True,
        },
    ),
    "bloom": Family(
        gpt_neox.adapt_bloom, "slow_but_exact", {"apply_residual_connection_post_layernorm": False}
    ),
    "llama": Family(llama.adapt),
    "mistral": Family(llama.adapt, _WINDOWS),
    # transformers loads a Mistral whose config has layer_types as this.
    "ministral": Family(llama.adapt, _WINDOWS),
    "qwen2": Family(llama.adapt, _QWEN),
    "qwen3": Family(llama.adapt, _QWEN),
    "smollm3": Family(llama.adapt, f"{_QWEN} no_rope_layers no_rope_layer_interval"),
    "granite": Family(llama.adapt, _GRANITE),
    "gemma": Family(llama.adapt, only=_CAUSAL),
    "gemma2": Family(llama.adapt, _GEMMA, _CAUSAL),
    "gemma3": Family(llama.adapt, _GEMMA, _CAUSAL),
    "gemma3_text": Family(llama.adapt, _GEMMA, _CAUSAL),
    "olmo2": Family(llama.adapt),
    "olmo3": Family(llama.adapt, _WINDOWS),
    "phi": Family(gpt_neox.adapt_phi, only={"qk_layernorm": False}),
    "phi3": Family(llama.adapt, "sliding_window original_max_position_embeddings"),
    "granitemoe": Family(llama.adapt, f"{_GRANITE} {_EXPERTS}"),
    "mixtral": Family(llama.adapt, f"sliding_window {_EXPERTS}"),
    "qwen3_moe": Family(
        llama.adapt,
        f"{_QWEN} {_EXPERTS} moe_intermediate_size norm_topk_prob",
        {"decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "olmoe": Family(llama.adapt, f"{_EXPERTS} norm_topk_prob", {"clip_qkv": None}),
    "gpt_oss": Family(llama.adapt, f"{_WINDOWS} {_EXPERTS} swiglu_alpha swiglu_limit"),
}


def context_of(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", _UNLIMITED_CONTEXT)


def check_family(name: str, model_type: str, config: PreTrainedConfig | None) -> None:
    """Refuses what no adapter computes exactly. There is no `config` if transformers lacks the family."""
    text = config and config.get_text_config()
    if odd := [kind for kind in getattr(text, "layer_types", None) or () if kind not in _SOFTMAX_LAYERS]:
        raise ValueError(
            f"{name} has {len(odd)} layers of the kind {odd[0]}, and qktrace explains only softmax attention "
            "over all earlier tokens or a sliding window: choose a model that has that in every layer"
        )
    if text is None or model_type not in FAMILIES:
        raise ValueError(
            f"{name} is of the {model_type} family, which qktrace does not support: "
            f"choose a model of one of {', '.join(FAMILIES)}"
        )
    for option in _uncovered(FAMILIES[model_type], text):
        raise ValueError(
            f"{name} sets {option}={getattr(text, option)!r:.60}, which the {model_type} adapter does not "
            "compute, and qktrace approximates nothing: choose a model without that"
        )


def _uncovered(family: Family, config: PreTrainedConfig) -> Iterator[str]:
    """An option that a later transformers adds is taken to change nothing while it has its default."""
    for option, value in {"is_causal": True, **family.only}.items():
        if (getattr(config, option, value) or None) != (value or None):
            yield option
    if unknown := family.unknown(config):
        default = type(config)()
        yield from (option for option in unknown if getattr(config, option) != getattr(default, option))
    if getattr(config, "word_embed_proj_dim", config.hidden_size) != config.hidden_size:
        yield "word_embed_proj_dim"
    if getattr(config, "slow_but_exact", False) and config.pretraining_tp > 1:  # which drops two biases
        yield "slow_but_exact"
