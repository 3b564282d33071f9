"""Imports jsonschema without its IRI format checker, which compiles grammars for seconds on import."""

import importlib
import importlib.util
import sys
from types import ModuleType

_IRI_CHECKER_MODULE = "rfc3987_syntax"


def import_jsonschema() -> None:
    """Import jsonschema, so that it imports the IRI checker only when it first checks an IRI."""
    if _IRI_CHECKER_MODULE in sys.modules or not importlib.util.find_spec(_IRI_CHECKER_MODULE):
        return
    proxy = ModuleType(_IRI_CHECKER_MODULE)
    vars(proxy)["is_valid_syntax"] = _is_valid_syntax  # the only name that jsonschema imports
    sys.modules[_IRI_CHECKER_MODULE] = proxy
    try:
        importlib.import_module("jsonschema")
    finally:
        del sys.modules[_IRI_CHECKER_MODULE]


def _is_valid_syntax(term: str, value: str) -> bool:
    return bool(importlib.import_module(_IRI_CHECKER_MODULE).is_valid_syntax(term, value))
