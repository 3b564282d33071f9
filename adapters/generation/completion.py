"""Generates raw text, without parsing or retries: completions, and answers under a request's grammar."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import product
from threading import Event

from ..engines.base import CacheScope, DraftHints, EngineRequest
from ..errors import InvalidRequest, RepairFailed
from .cancellation import Cancelled
from .detokenizer import Detokenizer, iter_output_tokens
from .events import ChoiceFinished, GenerationEvent, KeepAlive, Usage
from .limits import resolve_max_tokens, validate_request_limits, validate_token_count
from .model import Model
from .preprocessing import offset_seed, prepare_request, resolve_sampling_params
from .request import AttemptTrace, GenerationRequest


def start_completion(
    prompts: Sequence[str | Sequence[int]], request: GenerationRequest, model: Model, cancel_event: Event
) -> Generator[GenerationEvent, None, None]:
    """Start generating `request.n` choices for each prompt, and return their event stream.

    An invalid request or a full engine queue raises here, before the first event.
    """
    validate_request_limits(replace(request, n=request.n * len(prompts)))
    sampling_params = resolve_sampling_params(request, model)
    grammar = request.answer_grammar.render_grammar(model.tokenizer) if request.answer_grammar else None
    engine_requests = []
    for prompt in prompts:
        token_ids = _encode_prompt(prompt, model)
        prompt_text = prompt if isinstance(prompt, str) else model.tokenizer.decode(token_ids)
        engine_requests.append(
            EngineRequest(
                prompt_token_ids=token_ids,
                grammar=grammar,
                sampling_params=sampling_params,
                max_tokens=resolve_max_tokens(model, len(token_ids), request.max_tokens),
                draft_hints=DraftHints(source_texts=(prompt_text,)),
                cache_scope=CacheScope(request.cache_salt),
            )
        )
    events = _generate_choices(engine_requests, request, model, cancel_event)
    next(events)  # Wait for the KeepAlive that marks admission by the engine.
    return events


def start_constrained_answer(
    request: GenerationRequest, model: Model, cancel_event: Event
) -> Generator[GenerationEvent, None, None]:
    """Start generating the next assistant message as text that matches `request.answer_grammar`."""
    prepared = prepare_request(request, model)
    if prepared.constraints.tools:
        raise InvalidRequest(
            'A choice, regex or grammar allows no call. Set tool_choice="none", or use `response_format`.',
            param="structured_outputs",
        )
    # Any prefix, even an empty one, skips the model's reasoning.
    prompt_input = replace(prepared.prompt_input, assistant_prefix=request.assistant_prefix or "")
    return start_completion([model.renderer.render(prompt_input).token_ids], request, model, cancel_event)


def _encode_prompt(prompt: str | Sequence[int], model: Model) -> tuple[int, ...]:
    tokenizer = model.tokenizer
    if not isinstance(prompt, str):
        if not prompt or not all(0 <= token_id < tokenizer.vocab_size for token_id in prompt):
            raise InvalidRequest(
                f"A prompt needs token ids from 0 to {tokenizer.vocab_size - 1}.", param="prompt"
            )
        return tuple(prompt)
    validate_token_count(model.config, prompt)
    token_ids = tokenizer.encode(prompt)
    bos_token_id = tokenizer.hf_tokenizer.bos_token_id
    expects_bos_token = bos_token_id in tokenizer.hf_tokenizer.backend_tokenizer.encode("").ids
    if expects_bos_token and token_ids[:1] != [bos_token_id]:
        return (bos_token_id, *token_ids)
    # An empty prompt starts a new document, which follows an EOS token.
    return tuple(token_ids or [tokenizer.eos_token_id])


def _generate_choices(
    engine_requests: list[EngineRequest], request: GenerationRequest, model: Model, cancel_event: Event
) -> Generator[GenerationEvent, None, None]:
    total_usage = Usage()
    for choice_index, (engine_request, sample_index) in enumerate(product(engine_requests, range(request.n))):
        sampling_params = offset_seed(engine_request.sampling_params, sample_index)
        seeded_request = replace(engine_request, sampling_params=sampling_params)
        usage = yield from _generate_choice(seeded_request, request, model, choice_index, cancel_event)
        if sample_index > 0:
            # The choices of one prompt share it, so it is counted once.
            usage = replace(usage, prompt_tokens=0, cached_tokens=0)
        total_usage += usage
    yield total_usage


def _generate_choice(
    engine_request: EngineRequest,
    request: GenerationRequest,
    model: Model,
    choice_index: int,
    cancel_event: Event,
) -> Generator[GenerationEvent, None, Usage]:
    """Yield the events of one choice and return its usage."""
    stop_strings = () if request.answer_grammar else request.stop  # would cut the text short of its grammar
    detokenizer = Detokenizer(model.tokenizer, choice_index, stop_strings)
    usage = Usage(prompt_tokens=len(engine_request.prompt_token_ids))
    with closing(model.engine.generate(engine_request, cancel_event)) as outputs:
        for output_index, output in enumerate(outputs):
            usage += Usage(cached_tokens=output.cached_tokens, forward_passes=output.forward_passes)
            if output_index == 0 or not output.token_ids:
                yield KeepAlive(choice_index)
            for token_id, logprobs in iter_output_tokens(output):
                yield from detokenizer.feed_token(token_id, logprobs)
                if detokenizer.stop_string:
                    yield ChoiceFinished(choice_index, "stop", detokenizer.stop_string)
                    return usage + detokenizer.usage
            if output.finish_reason:
                final_deltas, _ = detokenizer.finish_output(truncated=output.finish_reason == "length")
                yield from final_deltas
                _validate_text(engine_request, detokenizer.token_ids, output.finish_reason, request, model)
                yield ChoiceFinished(choice_index, output.finish_reason)
                return usage + detokenizer.usage
    raise Cancelled()


def _validate_text(
    engine_request: EngineRequest,
    token_ids: Sequence[int],
    finish_reason: str,
    request: GenerationRequest,
    model: Model,
) -> None:
    """Report the attempt, and raise RepairFailed if an engine without grammars broke `answer_grammar`."""
    if request.answer_grammar is None:
        return
    tokenizer = model.tokenizer
    text = tokenizer.decode(token_id for token_id in token_ids if token_id not in tokenizer.stop_token_ids)
    is_unchecked = finish_reason == "stop" and not model.config.enforces_grammar
    error = request.answer_grammar.find_error(text) if is_unchecked else None
    if request.on_attempt:
        prompt_text = tokenizer.decode(engine_request.prompt_token_ids)
        request.on_attempt(AttemptTrace(0, prompt_text, text, (error,) if error else ()))
    if error:
        raise RepairFailed(
            f"The model's output does not match `structured_outputs`: {error}.",
            details={"raw_output": text, "problems": [error]},
        )
