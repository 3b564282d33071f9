"""Checks the variables that a request passes to the chat template as `chat_template_kwargs`."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequest
from ..grammar.tokenizer import Tokenizer
from .escaping import escape_special_tokens

# Set by transformers, besides the special tokens and the parameters of `apply_chat_template`.
_RESERVED_NAMES = {"self", "messages", "conversations"}


def prepare_template_kwargs(template_kwargs: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Return `template_kwargs` with escaped values. Raise InvalidRequest if one is not a plain variable."""
    if not template_kwargs:
        return {}
    hf_tokenizer = tokenizer.hf_tokenizer
    # A parameter such as `chat_template` would let the request replace the template.
    parameter_names = inspect.signature(hf_tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    reserved_names = {*_RESERVED_NAMES, *parameter_names, *hf_tokenizer.special_tokens_map}
    if names := reserved_names & template_kwargs.keys():
        raise InvalidRequest(
            f"chat_template_kwargs cannot set `{min(names)}`, which surecall or transformers controls.",
            param="chat_template_kwargs",
        )
    return {name: escape_special_tokens(value, tokenizer) for name, value in template_kwargs.items()}
