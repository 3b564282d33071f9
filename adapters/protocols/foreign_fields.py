"""Request fields of vLLM, llama.cpp and Ollama that surecall does not declare, and how it treats each."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

# Accepted with any value: they control scheduling, caching or diagnostics, and cannot change the output.
IGNORED_FIELDS = frozenset(
    {
        "cache_prompt",
        "id_slot",
        "keep_alive",
        "n_cache_reuse",
        "n_keep",
        "priority",
        "request_id",
        "return_progress",
        "slot_id",
        "timings_per_token",
    }
)
# Accepted only with the value that describes what surecall does anyway.
NO_OP_VALUES: Mapping[str, object] = {
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "min_keep", "min_tokens", "mirostat"), 0),
    **dict.fromkeys(("n_probs", "top_a", "xtc_probability"), 0),
    **dict.fromkeys(("best_of", "length_penalty", "tfs_z", "typical_p"), 1),
    **dict.fromkeys(("continue_final_message", "echo", "ignore_eos", "include_stop_str_in_output"), False),
    **dict.fromkeys(("raw", "return_token_ids", "use_beam_search"), False),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning", "parse_tool_calls"), True),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
    **{name: [] for name in ("bad_words", "lora", "stop_token_ids")},
    "options": {},
    "reasoning_format": "deepseek",
    "top_n_sigma": -1,
}
# The fields that have the same purpose here, in any protocol. An error names those that its protocol has.
_EQUIVALENTS = {
    ("max_tokens", "max_output_tokens"): (
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
        "max_new_tokens",
        "max_length",
        "n_predict",
        "num_predict",
        "max_tokens_to_sample",
    ),
    ("stop", "stop_sequences"): ("stop", "stop_sequences", "stop_strings", "stop_token_ids"),
    ("response_format", "text", "output_config"): (
        "format",
        "json_schema",
        "guided_json",
        "response_format",
        "response_schema",
        "output_config",
        "structured_outputs",
        "text",
    ),
    ("structured_outputs",): ("grammar", "grammar_lazy", "guided_choice", "guided_grammar", "guided_regex"),
    ("reasoning_effort", "reasoning", "thinking"): (
        "think",
        "thinking",
        "enable_thinking",
        "reasoning",
        "reasoning_effort",
        "reasoning_budget",
        "thinking_budget",
        "thinking_budget_tokens",
        "thinking_token_budget",
    ),
    ("temperature", "top_p", "min_p"): (
        "do_sample",
        "dynatemp_range",
        "mirostat",
        "samplers",
        "tfs_z",
        "top_a",
        "top_n_sigma",
        "typical_p",
        "xtc_probability",
    ),
    ("repetition_penalty",): ("dry_multiplier", "no_repeat_ngram_size", "repeat_last_n", "repeat_penalty"),
    ("logit_bias",): ("allowed_token_ids", "bad_words", "ignore_eos"),
    ("logprobs", "top_logprobs"): ("n_probs", "prompt_logprobs"),
    ("n",): ("best_of", "n_cmpl", "use_beam_search"),
    ("messages", "input", "prompt"): (
        "continue_final_message",
        "input",
        "instructions",
        "messages",
        "prompt",
        "system",
    ),
    ("chat_template_kwargs",): ("documents",),
}
_SERVER_OPTION_HINTS = {
    **dict.fromkeys(("n_ctx", "num_ctx"), "Set the option context_length (--context-length) instead."),
    **dict.fromkeys(("chat_template", "template"), "Set the option tokenizer (--tokenizer) instead."),
    "options": "Send its sampling fields at the top level, such as `temperature` and `repetition_penalty`.",
    "raw": "For a prompt without the chat template, use /v1/completions.",
}


def suggest_replacement(name: str, declared_names: Collection[str]) -> str:
    """Return the sentence that tells a client what to send instead of the field `name`."""
    if name in _SERVER_OPTION_HINTS:
        return _SERVER_OPTION_HINTS[name]
    equivalents = [own for own_names, names in _EQUIVALENTS.items() if name in names for own in own_names]
    candidates = [own for own in equivalents if own in declared_names]
    candidates = candidates or get_close_matches(name[:80], declared_names, n=1, cutoff=0.8)
    if not candidates:
        return "It has no equivalent here; omit the field."
    return f"Use {' or '.join(f'`{candidate}`' for candidate in candidates)} instead."
