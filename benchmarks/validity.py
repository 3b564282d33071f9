"""Forces calls out of tiny random-weight models, at temperature 1, and checks each with stock jsonschema."""

import json
import sys
from collections import Counter
from random import Random

import jsonschema
import openai

from surecall import OpenAI
from tests import tiny_models
from tests.chat_requests import create_completion, make_tool_with_schema
from tests.schemas import LEAF_CASES, generate_random_arguments

# Random weights rarely close an unbounded string, and a truncated reply has no call to check.
BOUNDED_LEAF_CASES = [
    (schema | {"maxLength": 6} if schema == {"type": "string"} else schema, value)
    for schema, value in LEAF_CASES
]
BOUNDED_LEAF_CASES = [leaf for leaf in BOUNDED_LEAF_CASES if "additionalProperties" not in leaf[0]]
BOUNDED_LEAF_CASES += [
    ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 3}, [1])
]


def count_outcomes(template, count):
    client = OpenAI(model=tiny_models.build_tiny_model(template))
    random = Random(template)
    counts = Counter()
    for seed in range(count):
        schemas = {
            name: generate_random_arguments(random, BOUNDED_LEAF_CASES)[0] for name in ("first", "second")
        }
        tools = [make_tool_with_schema(schema, name) for name, schema in schemas.items()]
        choice = random.choice(["required", {"type": "function", "function": {"name": "first"}}])
        try:
            reply = create_completion(
                client,
                tools=tools,
                tool_choice=choice,
                temperature=1,
                seed=seed,
                max_tokens=400,
                reasoning_effort="none",
                stream=bool(seed % 2),
            ).choices[0]
        except openai.APIError as error:
            if error.code != "invalid_model_output":
                raise
            counts["refused after repairs"] += 1
            continue
        counts[reply.finish_reason] += 1
        for call in reply.message.tool_calls or ():
            checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
            validator = jsonschema.Draft202012Validator(schemas[call.function.name], format_checker=checker)
            is_valid = validator.is_valid(json.loads(call.function.arguments))
            counts["valid calls" if is_valid else "invalid calls"] += 1
    return counts


if __name__ == "__main__":
    print(dict(count_outcomes(sys.argv[1] if sys.argv[1:] else "smollm2", 1000)))
