"""Converts requests to vLLM's parameters and validates its outputs, for both vLLM engines."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from ...errors import EngineError, GrammarError, InvalidRequest, SurecallError
from ..base import EngineOutput, EngineRequest, TokenLogprobs
from ..options import Options

if TYPE_CHECKING:
    from ...grammar.matcher import GrammarMatcher
    from ...grammar.tokenizer import Tokenizer

STRUCTURED_OUTPUTS_CONFIG = {"backend": "guidance", "enable_in_reasoning": True}
REQUIRED_SERVER_FLAG = """--structured-outputs-config '{"backend":"guidance","enable_in_reasoning":true}'"""
# vLLM's server reports this instead of -inf, the logprob of a token that the grammar masks.
MASKED_LOGPROB = -9999.0
# More entries raise an exception in vLLM's GPU model runner, which ends every request of the engine.
MAX_LOGIT_BIAS_ENTRIES = 1024
_REQUESTS_PER_INTERVAL_STEP = 4
_MAX_STREAM_INTERVAL = 16


def reject_unsupported_options(options: Options, hint_by_option: Mapping[str, str]) -> None:
    """Raise `InvalidRequest`, with the option's hint, if an option in `hint_by_option` is not the default."""
    defaults = Options()
    for name, hint in hint_by_option.items():
        if getattr(options, name) != getattr(defaults, name):
            raise InvalidRequest(f"The option {name} does not apply to this engine. {hint}", param=name)


def build_sampling_kwargs(request: EngineRequest, tokenizer: "Tokenizer") -> dict[str, Any]:
    """Return vLLM's sampling parameters for `request`. All are explicit, so vLLM's defaults never apply."""
    params = request.sampling_params
    if len(params.logit_bias) > MAX_LOGIT_BIAS_ENTRIES:
        raise InvalidRequest(
            f"logit_bias has {len(params.logit_bias):,} entries; "
            f"the limit on vLLM is {MAX_LOGIT_BIAS_ENTRIES:,}.",
            param="logit_bias",
        )
    if params.top_k >= tokenizer.vocab_size:  # filters nothing, and may overflow vLLM's int32 buffer
        params = replace(params, top_k=0)
    if params.top_p == 0:  # valid for OpenAI but not for vLLM; equivalent to greedy decoding
        params = replace(params, top_p=1.0, top_k=1)
    if params.seed is not None:
        params = replace(params, seed=params.seed % 2**63)  # vLLM treats -1 as no seed
    if request.return_token_logprobs and params.logprobs is None:
        params = replace(params, logprobs=0)  # returns the sampled token's logprob only
    return vars(params) | {
        "logit_bias": dict(params.logit_bias) or None,
        "max_tokens": request.max_tokens,
        "stop_token_ids": sorted(tokenizer.stop_token_ids),
    }


def compute_stream_interval(active_request_count: int) -> int:
    """Return the number of tokens per streamed output. It grows with load, to amortize per-output costs."""
    return min(1 + active_request_count // _REQUESTS_PER_INTERVAL_STEP, _MAX_STREAM_INTERVAL)


def convert_logprobs(
    request: EngineRequest, token_id: int, logprob_by_token_id: Mapping[int, float]
) -> TokenLogprobs:
    """Convert vLLM's logprobs at one position, which always include the sampled `token_id`."""
    ranked = sorted(logprob_by_token_id.items(), key=lambda item: item[1], reverse=True)
    top_logprobs = tuple(
        (top_token_id, logprob)
        for top_token_id, logprob in ranked[: request.sampling_params.logprobs]
        if logprob > MASKED_LOGPROB
    )
    return TokenLogprobs(logprob_by_token_id[token_id], top_logprobs)


def convert_finish_reason(finish_reason: str | None) -> Literal["stop", "length"] | None:
    """Return `finish_reason`, or raise `EngineError` for an abnormal one such as "abort"."""
    match finish_reason:
        case None | "stop" | "length":
            return finish_reason
    raise EngineError(f"vLLM ended the request with finish_reason={finish_reason!r}. Its log has the cause.")


def convert_request_error(message: str) -> SurecallError:
    """Return the error for a request that vLLM rejected with `message`."""
    first_line = message.partition("\n")[0]  # later lines may quote the client's schema
    error_class = GrammarError if first_line.startswith("Grammar error") else InvalidRequest
    return error_class(f"vLLM rejected the request: {first_line}")


def postprocess_outputs(
    outputs: Generator[EngineOutput, None, None], request: EngineRequest, tokenizer: "Tokenizer"
) -> Generator[EngineOutput, None, None]:
    """Validate `outputs` against the grammar, remove padding tokens, and fill `token_logprobs`.

    The grammar is checked again here because vLLM reports success even if it ignored the grammar or
    stopped before the grammar accepted.
    """
    with closing(outputs):
        matcher = None if request.grammar is None else tokenizer.create_matcher(request.grammar)
        for output in outputs:
            if matcher is not None:
                _validate_against_grammar(output, matcher, tokenizer)
            if output.logprobs or any(token_id >= tokenizer.vocab_size for token_id in output.token_ids):
                output = _remove_padding_tokens(output, tokenizer.vocab_size)
            if request.return_token_logprobs:
                output = replace(output, token_logprobs=tuple(entry.logprob for entry in output.logprobs))
                if request.sampling_params.logprobs is None:
                    output = replace(output, logprobs=())
            yield output


def _validate_against_grammar(
    output: EngineOutput, matcher: "GrammarMatcher", tokenizer: "Tokenizer"
) -> None:
    """Advance `matcher` over `output`, and raise if a token is invalid or generation stopped too early."""
    content_token_ids = output.token_ids
    stop_token_ids = []
    if content_token_ids and content_token_ids[-1] in tokenizer.stop_token_ids:
        stop_token_ids = [content_token_ids[-1]]
        content_token_ids = content_token_ids[:-1]

    if content_token_ids:
        has_padding_token = max(content_token_ids) >= tokenizer.vocab_size
        if has_padding_token or matcher.count_valid_tokens(content_token_ids) < len(content_token_ids):
            raise EngineError(f"vLLM ignored the grammar. Start the server with {REQUIRED_SERVER_FLAG}.")
        matcher.consume_tokens(content_token_ids)

    if output.finish_reason != "stop" or matcher.is_accepting:
        return
    if matcher.count_valid_tokens(stop_token_ids) == 0:
        raise GrammarError("The grammar failed: vLLM stopped before the output was complete")


def _remove_padding_tokens(output: EngineOutput, vocab_size: int) -> EngineOutput:
    """Drop token ids of `vocab_size` and above. They come from padded logits and decode to no text."""
    logprobs = []
    for token_id, entry in zip(output.token_ids, output.logprobs, strict=False):
        if token_id < vocab_size:
            top_logprobs = tuple(
                (top_id, value) for top_id, value in entry.top_logprobs if top_id < vocab_size
            )
            logprobs.append(TokenLogprobs(entry.logprob, top_logprobs))
    token_ids = tuple(token_id for token_id in output.token_ids if token_id < vocab_size)
    return replace(output, token_ids=token_ids, logprobs=tuple(logprobs))
