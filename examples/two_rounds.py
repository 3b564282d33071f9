"""A weather and calculator program written for OpenAI. Only the import differs.

Run it with SURECALL_MODEL=ibm-granite/granite-4.0-350m, as `make demo` does.
"""

import json
import operator

from surecall import OpenAI  # was: from openai import OpenAI

SAMPLE_CELSIUS = {"Paris": 18, "Tokyo": 24, "Cairo": 33}
OPERATIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


def get_weather(city):
    if city not in SAMPLE_CELSIUS:
        return {"error": "Unknown city"}
    return {"city": city, "celsius": SAMPLE_CELSIUS[city]}


def calculate(operation, a, b):
    return {"result": OPERATIONS[operation](a, b)}


def define_tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


FUNCTIONS = {"get_weather": get_weather, "calculate": calculate}
TOOLS = [
    define_tool("get_weather", "Get the current weather in a city.", city={"type": "string"}),
    define_tool(
        "calculate",
        "Do arithmetic on two numbers.",
        operation={"type": "string", "enum": list(OPERATIONS)},
        a={"type": "number"},
        b={"type": "number"},
    ),
]
client = OpenAI()


def answer_question(question):
    print(f"\n> {question}")
    messages = [{"role": "user", "content": question}]
    for _ in range(3):
        completion = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        if not message.tool_calls:
            print(message.content)
            return
        messages.append(message)
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            print(f"  {call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    print("The model was still calling tools after three rounds.")


def classify_weather(report):
    print(f"\n> {report}")
    sky = {"type": "string", "enum": ["晴天", "下雨", "下雪"]}
    completion = client.chat.completions.create(
        model="gpt-4o",
        messages=[{"role": "user", "content": report}],
        tools=[define_tool("record_weather", "记录天气。", sky=sky)],
        tool_choice={"type": "function", "function": {"name": "record_weather"}},
    )
    print(f"  record_weather({completion.choices[0].message.tool_calls[0].function.arguments})")


answer_question("What is 1234 times 5678?")
answer_question("What is the weather in Paris and in Tokyo?")
answer_question("Good morning!")
classify_weather("今天北京下雪了。")
