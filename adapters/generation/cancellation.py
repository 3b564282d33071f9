"""The error that ends a cancelled request."""

from ..errors import EngineError


class Cancelled(EngineError):
    """The request's cancel event was set before generation finished."""

    status = 499
    code = "cancelled"

    def __init__(self, message: str = "The request was cancelled.") -> None:
        super().__init__(message)
