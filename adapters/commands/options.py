"""The model flags that every command shares: one for each field of `Options`."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..engines.options import DEFAULT_MODEL, Options
from ..errors import InvalidRequest


def _make_flag(help_text: str, *flag_names: str, **kwargs: Any) -> Any:
    return typer.Option(*flag_names, help=help_text, rich_help_panel="Model", **kwargs)


def _declare_model_flags(
    model: Annotated[
        str | None,
        _make_flag(
            f"Hub id, directory, GGUF file or ollama:NAME. Defaults to SURECALL_MODEL, or {DEFAULT_MODEL}.",
            "--model",
            "-m",
        ),
    ] = None,
    engine: Annotated[str, _make_flag("local, vllm, or the URL of a vLLM server.")] = "local",
    device: Annotated[str | None, _make_flag("Such as cpu or cuda:1. Defaults to the fastest.")] = None,
    quantize: Annotated[str | None, _make_flag("int8 or int4, to reduce memory use.")] = None,
    dtype: Annotated[str, _make_flag("auto, float32, bfloat16 or float16.")] = "auto",
    max_repairs: Annotated[int, _make_flag("Maximum retries after an invalid call.")] = Options.max_repairs,
    speculate: Annotated[bool, _make_flag("Use speculative decoding.")] = True,
    draft_model: Annotated[
        str | None, _make_flag("A smaller model with the same vocabulary, to draft prose.")
    ] = None,
    prefix_cache: Annotated[bool, _make_flag("Reuse the KV cache of shared prompt prefixes.")] = True,
    context_length: Annotated[int | None, _make_flag("In tokens. Defaults to the model's.")] = None,
    revision: Annotated[str | None, _make_flag("Branch, tag or commit on the hub.")] = None,
    tokenizer: Annotated[str | None, _make_flag("Hub id or directory. Defaults to the model's.")] = None,
    prompts: Annotated[Path | None, _make_flag("Directory of prompt template overrides.")] = None,
    chat_template: Annotated[str | None, _make_flag("Jinja file that replaces the model's template.")] = None,
    tool_format: Annotated[
        str | None, _make_flag("Format name, or a JSON file from `check --show-format`.")
    ] = None,
    profile: Annotated[
        str | None, _make_flag("File from `surecall tune`, or off to withhold no call.")
    ] = None,
    trust_remote_code: Annotated[bool, _make_flag("Run custom code from the model's repository.")] = False,
    engine_options: Annotated[str, _make_flag("Engine-specific options, as a JSON object.")] = "{}",
    engine_api_key: Annotated[
        str | None, _make_flag("API key of the vLLM server.", envvar="SURECALL_ENGINE_API_KEY")
    ] = None,
) -> None:
    """Never called: `with_model_options` copies this signature, from which Typer derives the flags."""


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `options: Options` parameter of `command` with one flag for each option."""
    model_parameters = inspect.signature(_declare_model_flags).parameters
    command_parameters = dict(inspect.signature(command).parameters)
    del command_parameters["options"]

    @functools.wraps(command)
    def wrapper(**kwargs: Any) -> None:
        option_values = {name: kwargs.pop(name) for name in model_parameters}
        engine_options = parse_json_object(option_values.pop("engine_options"), "--engine-options")
        command(options=Options(engine_options=engine_options, **option_values), **kwargs)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in (*command_parameters.values(), *model_parameters.values())
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def parse_json_object(text: str, flag: str) -> dict[str, Any]:
    """Parse the value of `flag` as a JSON object."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{flag} must be a JSON object, not {text!r}.")
    return value
