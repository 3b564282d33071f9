"""Exception types, each with an HTTP status and an error code. Each protocol defines their JSON body."""

from collections.abc import Mapping


class SurecallError(Exception):
    """The base class of errors whose `message` is safe to show to the user unchanged."""

    status = 500
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        details: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code
        self.details = dict(details or {})


class InvalidRequest(SurecallError):
    """A request, input file or option is invalid."""

    status = 400
    code = "invalid_request"


class NotFound(SurecallError):
    """The model or endpoint does not exist."""

    status = 404
    code = "model_not_found"


class RepairFailed(SurecallError):
    """The model's output was still invalid after `max_repairs` retries."""

    status = 422
    code = "invalid_model_output"


class Busy(SurecallError):
    """The request queue is full."""

    status = 429
    code = "queue_full"


class EngineError(SurecallError):
    """The model could not be loaded or reached, or it failed during generation."""

    status = 503
    code = "engine_error"


class EngineDown(EngineError):
    """The engine crashed or is unreachable. A retry may succeed after it restarts."""

    code = "engine_down"


class GrammarError(EngineError):
    """A grammar failed to compile, or its matcher failed during generation."""

    code = "grammar_error"
