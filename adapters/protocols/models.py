"""Handler for `/v1/models`, which lists the one served model."""

from typing import TYPE_CHECKING

from .http import JsonObject, ModelResolver, Request, Response, encode_json

if TYPE_CHECKING:
    from ..generation.model import Model

PATH = "/v1/models"


def get_models(request: Request, resolve_model: ModelResolver) -> Response:
    """Return the model list, or one model for `/v1/models/NAME`."""
    model_name = request.path.removeprefix(PATH).strip("/")
    if model_name:
        return Response(200, encode_json(_format_model(resolve_model(model_name))))
    return Response(200, encode_json({"object": "list", "data": [_format_model(resolve_model(None))]}))


def _format_model(model: "Model") -> JsonObject:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "surecall",
        "max_model_len": model.config.context_length,
        # Anthropic's clients read these fields.
        "type": "model",
        "display_name": model.name,
        "created_at": "1970-01-01T00:00:00Z",
    }
