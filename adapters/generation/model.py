"""An engine together with its tokenizer, prompt renderer and grammar cache."""

from functools import partial

from ..caching import cache_by_size
from ..engines.base import Engine
from ..formats.overrides import FormatOverrides
from ..formats.renderer import PromptRenderer
from ..grammar.builder import Grammar, OutputConstraints, build_grammar
from ..prompt_loader import PromptLoader
from ..schema.validation import SCHEMA_CACHE_BYTES
from .decision.profile import Profile
from .limits import validate_token_count

# The output limits for a request without `max_tokens`, unless the model config sets its own.
DEFAULT_MAX_TOKENS = 4096
DEFAULT_MAX_TOKENS_WITH_THINKING = 16384


class Model:
    """A loaded model: the state that all of its requests share."""

    def __init__(
        self,
        engine: Engine,
        prompts: PromptLoader,
        max_repairs: int,
        overrides: FormatOverrides,
        profile: Profile,
    ) -> None:
        self.engine = engine
        self.prompts = prompts
        self.max_repairs = max_repairs
        self.profile = profile
        self.config = engine.model_config
        self.name = self.config.name
        self.tokenizer = self.config.tokenizer
        self.renderer = PromptRenderer(
            self.name, self.tokenizer, prompts, partial(validate_token_count, self.config), overrides
        )
        self.syntax = self.renderer.profile.syntax
        self.build_grammar = cache_by_size(SCHEMA_CACHE_BYTES, _estimate_grammar_bytes)(
            partial(build_grammar, syntax=self.syntax, tokenizer=self.tokenizer)
        )

    @property
    def default_max_tokens(self) -> int:
        if self.config.default_max_tokens:
            return self.config.default_max_tokens
        return DEFAULT_MAX_TOKENS_WITH_THINKING if self.renderer.supports_thinking else DEFAULT_MAX_TOKENS


def _estimate_grammar_bytes(grammar: Grammar, constraints: OutputConstraints) -> int:
    schemas = [constraints.answer_schema, *(schema for _, schema in constraints.tools)]
    return len(grammar.text) + sum(schema.nbytes for schema in schemas if schema)
