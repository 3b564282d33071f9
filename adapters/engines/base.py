"""The `Engine` protocol and its input and output types.

Engines work on token ids only. Messages, tools and wire formats belong to the layers above.
"""

from collections.abc import Generator
from dataclasses import dataclass
from threading import Event
from typing import TYPE_CHECKING, Literal, Protocol

from .draft_template import DraftTemplate

if TYPE_CHECKING:
    from ..grammar.tokenizer import Tokenizer


@dataclass(frozen=True)
class SamplingParams:
    """Sampling parameters. The defaults leave the model's distribution unchanged."""

    temperature: float = 1.0  # 0 selects greedy decoding
    top_p: float = 1.0
    top_k: int = 0  # 0 disables top-k filtering
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias) pairs
    seed: int | None = None
    logprobs: int | None = None  # number of top logprobs per token; None disables logprobs


@dataclass(frozen=True)
class DraftHints:
    """Predictions of the output, for speculative decoding. They affect speed, never the output."""

    template: DraftTemplate = ()
    source_texts: tuple[str, ...] = ()  # texts for prompt lookup, newest first


@dataclass(frozen=True)
class CacheScope:
    """Limits the requests with which an engine may share anything that it derives from a request's tokens."""

    # Identifies the tenant. Requests with different salts must not observe each other, even by timing.
    cache_salt: str = ""
    # The number of leading prompt tokens that depend on no message. Every tenant may share them.
    shared_prefix_length: int = 0


@dataclass(frozen=True)
class EngineRequest:
    """A request to generate one sequence."""

    prompt_token_ids: tuple[int, ...]
    grammar: str | None  # in llguidance's Lark syntax; None leaves the output unconstrained
    sampling_params: SamplingParams
    max_tokens: int  # the caller ensures that the prompt length plus `max_tokens` fits the context
    draft_hints: DraftHints = DraftHints()
    return_token_logprobs: bool = False  # whether to fill `EngineOutput.token_logprobs`
    cache_scope: CacheScope = CacheScope()


@dataclass(frozen=True)
class TokenLogprobs:
    """Logprobs at one output position.

    The local engine computes them before the grammar mask and the sampling parameters apply.
    vLLM computes them after the grammar mask.
    """

    logprob: float  # of the sampled token
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, logprob) pairs, most likely first


@dataclass(frozen=True)
class EngineOutput:
    """The delta since the previous output of a request. Sum the counts to get the request's totals."""

    token_ids: tuple[int, ...] = ()  # includes the stop token
    logprobs: tuple[TokenLogprobs, ...] = ()  # one per token, if `SamplingParams.logprobs` is set
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0  # prompt tokens found in the prefix cache
    forward_passes: int = 0  # 0 if the engine cannot count them
    # One per token, if `EngineRequest.return_token_logprobs` is set. Cheaper than `logprobs`, because
    # an engine may report 0.0 for a token that the grammar forces.
    token_logprobs: tuple[float, ...] = ()


@dataclass(frozen=True)
class WeightsDigest:
    """Hashes of a sample of a model's weights."""

    vectors: str
    matrices: str | None  # None if they are quantized

    def matches_digest(self, other: "WeightsDigest") -> bool:
        matrices_differ = self.matrices and other.matrices and self.matrices != other.matrices
        return self.vectors == other.vectors and not matrices_differ


@dataclass(frozen=True)
class ModelConfig:
    """The properties of a model that are available without loading its weights."""

    name: str
    tokenizer: "Tokenizer"
    context_length: int
    default_sampling_params: SamplingParams  # from the model's generation config
    enforces_grammar: bool = True  # False if the output may violate `EngineRequest.grammar`
    default_max_tokens: int | None = None  # if set, overrides the generation layer's default `max_tokens`
    weights_digest: WeightsDigest | None = None  # set only by an engine that has read the weights


class Engine(Protocol):
    """The interface that every inference engine implements."""

    @property
    def model_config(self) -> ModelConfig: ...

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        """Generate the outputs for `request`. This method is thread-safe.

        The first output, which may be empty, is yielded as soon as the request is admitted, so `Busy`
        is raised before a response starts. More empty outputs may follow while the request is queued.
        Generation stops at any of the tokenizer's `stop_token_ids`.

        Setting `cancel_event` or closing the generator aborts the request, which then ends without a
        `finish_reason`. A failure raises `EngineError` or its subclass `GrammarError`.
        """
