"""Resolves model names, loads each model on first use, and shares engines within the process."""

import os
import re
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from threading import Lock
from weakref import WeakValueDictionary

from .engines.base import Engine
from .engines.options import DEFAULT_MODEL, Options
from .engines.sources.gguf.locator import is_gguf_name
from .engines.sources.model_files import list_model_files, stat_files
from .errors import NotFound
from .formats.overrides import load_format_overrides
from .garbage_collection import pause_garbage_collection, promote_young_objects
from .generation.decision.profile import load_configured_profile, select_profile
from .generation.model import Model
from .prompt_loader import PromptLoader

_HUB_ID_PATTERN = re.compile(r"[\w.-]+/[\w.-]+")

_engine_cache: WeakValueDictionary[str, Engine] = WeakValueDictionary()
_engine_cache_lock = Lock()
# A strong reference, so that a program that creates one client per request does not reload the weights.
_last_used_engine: deque[Engine] = deque(maxlen=1)


class ModelRegistry:
    """The models of one client, server or batch run, loaded on first use.

    If `wrap_engine` is given, each model uses the engine that it returns, for example to record metrics.
    The wrapper is private to this registry; the engine under it is shared within the process.
    """

    def __init__(self, options: Options, wrap_engine: Callable[[Engine], Engine] | None = None) -> None:
        self.options = options
        self._wrap_engine = wrap_engine
        self._configured_name = options.configured_model
        self._models_by_name: dict[str | None, Model] = {}
        self._lock = Lock()
        if options.loaded_model is not None:
            self.get_model()  # copy the weights now, so that later training cannot change the replies

    def get_model(self, requested_name: str | None = None) -> Model:
        """Return the model that serves a request whose `model` field is `requested_name`.

        A hub id, a path or a GGUF name selects the model, unless one is configured: then it must name that
        model, or `NotFound` is raised. Any other name, such as "gpt-4o", is an alias of the configured one.
        """
        if not isinstance(self.options.engine, str):
            return self._get_or_load_model(None)  # an `Engine` instance has exactly one model
        if self.options.loaded_model is not None:
            return self._get_or_load_model(self._configured_name)

        explicit_name = requested_name if requested_name and _is_hub_id_or_path(requested_name) else None
        if not self._configured_name and not self.options.is_remote:
            return self._get_or_load_model(explicit_name or DEFAULT_MODEL)

        served_name = self._configured_name or self._get_or_load_model(None).name
        if explicit_name and not _is_same_model(explicit_name, served_name):
            raise NotFound(
                f"The model {explicit_name!r} is not served here; {served_name!r} is.", param="model"
            )
        return self._get_or_load_model(self._configured_name)

    def _get_or_load_model(self, model_name: str | None) -> Model:
        """Return the cached model, or load it. With `model_name=None`, the engine determines the model."""
        with self._lock:
            if model_name not in self._models_by_name:
                overrides = load_format_overrides(self.options)  # before the weights, to fail early
                configured_profile = load_configured_profile(self.options.profile)
                engine = _get_engine(model_name, self.options)
                profile = select_profile(configured_profile, engine.model_config)
                if self._wrap_engine is not None:
                    engine = self._wrap_engine(engine)
                prompts = PromptLoader(self.options.prompts)
                self._models_by_name[model_name] = Model(
                    engine, prompts, self.options.max_repairs, overrides, profile
                )
            return self._models_by_name[model_name]


def _is_hub_id_or_path(name: str) -> bool:
    if name.startswith(("/", "./", "../")) or _HUB_ID_PATTERN.fullmatch(name):
        return True
    if any(os.path.isfile(os.path.join(name, file)) for file in ("config.json", "adapter_config.json")):
        return True
    # llama.cpp's clients send the base name of the served file, which is then an alias.
    is_alias = name.lower().endswith(".gguf") and "/" not in name and not os.path.isfile(name)
    return not is_alias and is_gguf_name(name)


def _is_same_model(name: str, other_name: str) -> bool:
    return name.lower() == other_name.lower() or os.path.abspath(name) == os.path.abspath(other_name)


def _get_engine(model_name: str | None, options: Options) -> Engine:
    """Return the process-wide engine for `model_name` and `options`, creating it if necessary."""
    if not isinstance(options.engine, str):
        return options.engine
    if options.loaded_model is not None or options.loaded_tokenizer is not None:
        return _create_engine(model_name, options)  # `repr` does not identify a mutable object
    # The options reset here do not affect the engine. `engine_api_key` does, but `repr` omits it.
    normalized_options = replace(
        options,
        model=model_name,
        prompts=None,
        max_repairs=0,
        chat_template=None,
        tool_format=None,
        profile=None,
    )
    # Retraining may overwrite a model's files.
    file_stats = stat_files(list_model_files(model_name)) if model_name and not options.is_remote else None
    cache_key = repr((normalized_options, options.engine_api_key, file_stats))
    with _engine_cache_lock:
        engine = _engine_cache.get(cache_key)
        if engine is None:
            _last_used_engine.clear()  # free its memory before loading, unless a registry still uses it
            # Importing torch and transformers creates a million objects for the collector to rescan.
            with pause_garbage_collection():
                engine = _create_engine(model_name, options)
                promote_young_objects()
            _engine_cache[cache_key] = engine
        _last_used_engine.append(engine)
        return engine


def _create_engine(model_name: str | None, options: Options) -> Engine:
    # Import lazily: each of these modules is slow to import, and vLLM is optional.
    if options.is_remote or model_name is None:
        from .engines.vllm.remote import RemoteVllmEngine

        return RemoteVllmEngine(model_name, options)
    if options.engine == "vllm":
        from .engines.vllm.in_process import InProcessVllmEngine

        return InProcessVllmEngine(model_name, options)
    from .engines.sources.read_ahead import read_checkpoint_ahead

    with read_checkpoint_ahead(model_name, options.revision):
        from .engines.local.engine import LocalEngine

        return LocalEngine(model_name, options)
