"""The requests of the speed benchmark. All but BFCL's are model-labelled."""

import json
import tempfile
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from random import Random

from surecall.evals import Case, read_cases

SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BFCL_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "bfcl"
# The accuracy benchmarks and the built-in profiles share these.
MAX_CASE_CHARACTERS = 2600
ACCURACY_SETTINGS = {"temperature": 0, "max_tokens": 320, "reasoning_effort": "none"}
OUTPUT_CACHE_DIRECTORY = Path(".cache/outputs")


@dataclass(frozen=True)
class BenchmarkRequest:
    workload: str
    case: Case
    answer_schema: dict | None = None
    max_tokens: int = 256


def load_held_out_cases(category):
    """Return the odd-indexed cases, in a fixed shuffle. Everything is tuned on the others."""
    return _load_shuffled_cases(category, parity=1)


def select_cases(count, max_characters, is_held_out=True):
    """Return `count` BFCL cases, taken from each category in turn."""
    categories = [
        [
            case
            for case in _load_shuffled_cases(path.stem.removeprefix("BFCL_v4_"), parity=int(is_held_out))
            if len(json.dumps([case.messages, case.tools])) < max_characters
        ]
        for path in sorted(BFCL_DIRECTORY.glob("BFCL_v4_*.json"))
    ]
    return interleave_groups(categories)[:count]


def _load_shuffled_cases(category, parity):
    cases = read_cases(BFCL_DIRECTORY / f"BFCL_v4_{category}.json")[parity::2]
    return Random(category).sample(cases, len(cases))


def interleave_groups(groups):
    """Take one item from each group in turn, so that a partial run covers every group."""
    return [item for batch in zip_longest(*groups) for item in batch if item]


def iter_bfcl_requests(workload, categories, count):
    for category in categories:
        # The accuracy benchmarks take cases from the start of this list, so take these from its end.
        for case in load_held_out_cases(category)[::-1][:count]:
            yield BenchmarkRequest(workload, case)


def make_function(name, description, /, **properties):
    schemas = {
        key: {"type": schema} if isinstance(schema, str) else schema for key, schema in properties.items()
    }
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)}
    return {"name": name, "description": description, "parameters": parameters}


def make_case(name, question, tools, *expected, **extra_fields):
    calls = [{"name": tool_name, "arguments": arguments} for tool_name, arguments in expected]
    record = {"id": name, "question": question, "tools": tools, "expected": calls, **extra_fields}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "case.jsonl"
        path.write_text(json.dumps(record))
        return read_cases(path)[0]


def iter_agent_requests():
    tools = [
        make_function(
            "get_stock", "Count the units of a product in a warehouse.", product="string", warehouse="string"
        ),
        make_function("reorder", "Order more units of a product.", product="string", quantity="integer"),
    ]
    history = []
    for index, product in enumerate(["hinges", "brackets", "dowels", "washers", "rivets"]):
        steps = [
            (
                f"How many {product} are in the Leeds warehouse?",
                "get_stock",
                {"warehouse": "Leeds"},
                {"units": index},
            ),
            (
                f"Reorder {40 + index} {product}.",
                "reorder",
                {"quantity": 40 + index},
                {"order": 7100 + index},
            ),
        ]
        for question, name, other_arguments, result in steps:
            arguments, call_id = {"product": product, **other_arguments}, f"call_{len(history)}"
            yield BenchmarkRequest(
                "ten-turn agent", make_case(call_id, question, tools, (name, arguments), messages=history)
            )
            function = {"name": name, "arguments": json.dumps(arguments)}
            history = [
                *history,
                {"role": "user", "content": question},
                {
                    "role": "assistant",
                    "tool_calls": [{"id": call_id, "type": "function", "function": function}],
                },
                {"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)},
            ]


def iter_fifty_tool_requests():
    resources = [
        "invoice",
        "ticket",
        "contact",
        "meeting",
        "shipment",
        "coupon",
        "contract",
        "device",
        "playlist",
        "recipe",
    ]
    verbs = ["open", "archive", "delete", "print", "share"]
    tools = [
        make_function(f"{verb}_{resource}", f"{verb.title()} a {resource}.", id="integer")
        for resource in resources
        for verb in verbs
    ]
    yield BenchmarkRequest(
        "50 tools",
        make_case("fifty", "Please archive shipment 5831.", tools, ("archive_shipment", {"id": 5831})),
    )


def iter_copy_requests():
    text = (
        "The pump in the east greenhouse stopped twice on Tuesday night, and the backup valve did not open. "
        "We replaced the fuse, flushed the intake filter and logged a pressure of 2.4 bar after the restart. "
        "Please order two spare impellers before the frost, and ask the supplier whether the seal kit fits."
    )
    tools = [make_function("save_note", "Save a note, word for word.", text="string")]
    yield BenchmarkRequest(
        "long copied argument",
        make_case("note", f"Save this note: {text}", tools, ("save_note", {"text": text})),
    )


def iter_structured_requests():
    schema = make_function("", "", name="string", employer="string", age="integer", city="string")[
        "parameters"
    ]
    question = "Extract the details: Ines Okafor, 41, works for Northwind Ferries and lives in Porto."
    yield BenchmarkRequest(
        "structured answer", make_case("person", question, [], says=["Okafor", "41", "Porto"]), schema
    )


def iter_plain_requests():
    for name, question, keyword in (
        ("tides", "Explain why the sea has tides.", "moon"),
        ("bread", "Describe how bread is made, step by step.", "flour"),
    ):
        yield BenchmarkRequest("plain answer", make_case(name, question, [], says=[keyword]), max_tokens=64)


def iter_chinese_requests():
    unit = {"type": "string", "enum": ["摄氏度", "华氏度"]}
    tools = [make_function("get_weather", "查询城市的天气。", city="string", unit=unit)]
    expected = ("get_weather", {"city": "杭州", "unit": "摄氏度"})
    yield BenchmarkRequest("Chinese", make_case("hangzhou", "杭州今天多少摄氏度？", tools, expected))


def build_workloads(count):
    """Return each workload's requests, with `count` from each BFCL category."""
    return {
        "one-call": iter_bfcl_requests("BFCL, one call", ["simple_python", "multiple", "live_simple"], count),
        "parallel": iter_bfcl_requests("BFCL, parallel calls", ["parallel", "parallel_multiple"], count),
        "agent": iter_agent_requests(),
        "tools": iter_fifty_tool_requests(),
        "copy": iter_copy_requests(),
        "structured": iter_structured_requests(),
        "plain": iter_plain_requests(),
        "chinese": iter_chinese_requests(),
    }
