"""JSON Schema normalization and validation."""

from .deferred_import import import_jsonschema

import_jsonschema()
