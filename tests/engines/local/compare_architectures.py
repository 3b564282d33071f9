"""Compares the local engine with `generate()` on every causal architecture that can be built tiny.

    python -m tests.engines.local.compare_architectures [MODEL_TYPE ...]

It takes several minutes, so it is not part of the test suite. It fails if an architecture loads and then
gives other tokens than `generate()` or raises an error. Refusing to load is allowed.
"""

import string
import sys
import tempfile
import warnings
from collections import defaultdict

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from surecall.errors import SurecallError
from tests.engines.local.tiny_engines import TOKENIZER, load_engine, run_concurrently, run_request

MAX_PARAMETERS = 20_000_000
OUTPUT_TOKENS = 8
PROMPTS = ["A shared system prompt. One.", "A shared system prompt. And two."]
# Each value replaces those of the listed config fields that an architecture has.
TINY_FIELDS = {
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    1: "bos_token_id eos_token_id decoder_start_token_id n_group topk_group n_groups mamba_n_groups "
    "first_k_dense_replace attn_layer_offset num_dense_layers",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads attn_layer_period "
    "top_k_experts",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_attention_heads "
    "n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "linear_num_value_heads",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "sliding_window attention_chunk_size rotary_dim qk_rope_head_dim mamba_n_heads mamba_num_heads "
    "mamba_chunk_size chunk_size mamba_d_state state_size ssm_state_size hidden_size_per_layer_input",
    16: "head_dim v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank linear_key_head_dim mamba_d_head "
    "linear_value_head_dim mamba_head_dim global_head_dim kv_channels",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width "
    "attention_hidden_size",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size intermediate_size_mlp",
    128: "mamba_d_ssm",
    384: "vocab_size vocab_size_per_layer_input",
}
TINY_VALUES = {name: value for value, names in TINY_FIELDS.items() for name in names.split()}
TINY_VALUES |= {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True}
# Fields that an architecture needs besides, to be consistent or to include each kind of layer.
EXTRA_FIELDS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1},
    "mamba2": {"num_heads": 8},
    # Its mask has no window but its cache does, so with a short one `generate()` differs from `forward`.
    "moshi": {"sliding_window": 3000},
}


def shrink_fields(config):
    """Return the constructor arguments for a tiny version of `config`."""
    default_fields = config.to_dict()
    fields = {name: value for name, value in TINY_VALUES.items() if name in default_fields}
    if "kv_lora_rank" in fields:  # multi-head latent attention
        fields["num_key_value_heads"] = fields.get("num_attention_heads")
        fields.pop("head_dim", None)
    for name in config.sub_configs:
        if sub_config := getattr(config, name, None):
            fields[name] = shrink_fields(sub_config) | {"model_type": sub_config.model_type}
    return fields


def build_tiny_model(model_type):
    fields = shrink_fields(AutoConfig.for_model(model_type)) | EXTRA_FIELDS.get(model_type, {})
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))
    if meta_model.num_parameters() > MAX_PARAMETERS:
        raise ValueError(f"{meta_model.num_parameters()} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(meta_model.config, attn_implementation="eager")
    model.generation_config = GenerationConfig(pad_token_id=0)
    return model.float().eval().requires_grad_(False)


def generate_letters(model, prompt):
    letter_ids = TOKENIZER.encode(string.ascii_lowercase)
    input_ids = torch.tensor([TOKENIZER.encode(prompt)])
    token_ids = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=OUTPUT_TOKENS,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda batch_index, token_ids: letter_ids,
    )
    return TOKENIZER.decode(token_ids[0, -OUTPUT_TOKENS:].tolist())


def compare_architecture(model_type):
    """Return the verdict and a detail."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            model = build_tiny_model(model_type)
            expected_texts = [generate_letters(model, prompt) for prompt in PROMPTS]
            model.save_pretrained(directory)
        except Exception as error:
            return "cannot be built tiny", repr(error)
        try:
            engine = load_engine(directory)
        except SurecallError as error:
            return "refused", str(error)
        runner = engine._scheduler._runner
        runner.prefill_chunk_size = 16
        start_rule = f"/[a-z]{{{OUTPUT_TOKENS}}}/"
        draft_texts = [expected_texts[0][:3] + "zzzzz", expected_texts[0][:6] + "qq"]
        outputs = [run_request(engine, PROMPTS[0], start_rule, draft_texts=draft_texts)]
        outputs += run_concurrently(engine, PROMPTS, [start_rule] * 2)
    texts = [output.text for output in outputs]
    if texts != [expected_texts[0], *expected_texts]:
        return "WRONG", f"{type(runner).__name__} gave {texts}, expected {expected_texts}"
    return f"equal on {type(runner).__name__}", ""


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_types_by_verdict = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            verdict, detail = compare_architecture(model_type)
        except Exception as error:
            verdict, detail = "WRONG", repr(error)
        model_types_by_verdict[verdict].append(model_type)
        print(f"{model_type:28} {verdict} {' '.join(detail.split())[:160]}", flush=True)
    for verdict, model_types in model_types_by_verdict.items():
        print(f"{len(model_types):4} {verdict}")
    sys.exit("WRONG" in model_types_by_verdict)


if __name__ == "__main__":
    main()
