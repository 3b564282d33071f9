"""Generates seeded random schemas, each with a valid value."""

PROPERTY_NAMES = [
    "a",
    "ab",
    "type",
    "properties",
    "$ref",
    "required",
    "天気",
    "two words",
    "size",
    "x-y",
    "items",
]
STRING_VALUES = [
    "",
    "plain",
    "0420",
    "null",
    " \tedge \n\n",
    'say "hi" \\',
    "鱻🦩",
    "</parameter> </tool_call>",
    "it's",
    "[1]",
]

# (schema, valid value) pairs.
LEAF_CASES = [
    *(({"type": "string"}, text) for text in STRING_VALUES),
    ({"type": "string", "minLength": 2, "maxLength": 5}, "größe"),
    ({"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, "AB-123"),
    ({"type": "string", "format": "date"}, "2031-05-17"),
    ({"type": "string", "format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
    ({"enum": ["晴れ", "größer", "a b"]}, "晴れ"),
    ({"enum": [1, 2.5, None, True]}, 2.5),
    ({"const": "fixed"}, "fixed"),
    ({"type": "integer"}, 72057594037927937),
    ({"type": "integer", "minimum": -3, "exclusiveMaximum": 10}, 9),
    ({"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 100}, 35),
    ({"type": "number"}, -1.5e25),
    ({"type": "number", "minimum": 0, "maximum": 1}, 0.25),
    ({"type": "boolean"}, False),
    ({"type": ["boolean", "null"]}, None),
    ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, 7),
    ({"$ref": "#/$defs/tree"}, {"children": [{"children": []}]}),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, {"any key": 1, "other": 2}),
    ({"type": "array", "prefixItems": [{"type": "boolean"}, {"enum": ["x"]}], "items": False}, [True, "x"]),
]
TREE_SCHEMA = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
}


def generate_random_arguments(random, leaves=LEAF_CASES):
    """Return an object schema and arguments that match it."""
    schema, value = _generate_object(random, leaves, 2)
    return schema | {"$defs": {"tree": TREE_SCHEMA}}, value


def _generate_value(random, leaves, depth):
    if depth == 0:
        return random.choice(leaves)
    sample = random.random()
    if sample < 0.15:
        return _generate_object(random, leaves, depth - 1)
    if sample < 0.3:
        schema, value = _generate_value(random, leaves, depth - 1)
        return {"type": "array", "items": schema, "maxItems": 3}, [value] * random.randrange(4)
    return random.choice(leaves)


def _generate_object(random, leaves, depth):
    cases_by_key = {
        key: _generate_value(random, leaves, depth)
        for key in random.sample(PROPERTY_NAMES, random.randint(1, 4))
    }
    present_keys = random.sample(list(cases_by_key), random.randint(1, len(cases_by_key)))
    schema = {
        "type": "object",
        "properties": {key: schema for key, (schema, _) in cases_by_key.items()},
        "required": random.sample(present_keys, random.randint(0, len(present_keys))),
    }
    return schema, {key: cases_by_key[key][1] for key in present_keys}
