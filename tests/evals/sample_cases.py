"""Builders for small case files."""

import json

from surecall.evals import read_cases

WEATHER_TOOL = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "unit": {"enum": ["C", "F"], "default": "C"},
            "days": {"type": "integer"},
        },
        "required": ["city"],
    },
}
CLOCK_TOOL = {"name": "clock"}


def make_weather_call(city, **extra_fields):
    return {"name": "weather", "arguments": {"city": city, **extra_fields}}


def make_case(question, *expected, **extra_fields):
    return {
        "id": question,
        "question": question,
        "tools": [WEATHER_TOOL, CLOCK_TOOL],
        "expected": expected,
        **extra_fields,
    }


def make_city_cases(*names):
    """Build one case per city, whose id and question are the city's name."""
    return [make_case(name, make_weather_call(name)) for name in names]


def write_jsonl(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load_case(directory, record):
    return read_cases(write_jsonl(directory / "one.jsonl", [record]))[0]
