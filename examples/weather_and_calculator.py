"""A weather and calculator assistant. The forecasts are sample data.

python examples/weather_and_calculator.py "What is the weather in Oslo tomorrow?"
surecall chat --tools examples/weather_and_calculator.py
"""

import ast
import datetime
import math
import operator
import sys
from typing import Literal

from surecall import OpenAI, Toolbox, tool
from surecall.toolbox import ToolError

# (degrees Celsius, sky) for each day, starting today.
FORECASTS = {
    "oslo": [(-3, "snow"), (-6, "clear"), (-1, "cloudy")],
    "paris": [(9, "rain"), (11, "cloudy"), (12, "clear")],
    "tokyo": [(14, "clear"), (13, "clear"), (10, "rain")],
}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}
QUESTIONS = ["What is the weather in Paris?", "Will it snow in Oslo tomorrow?", "What is 17.5 * (12 + 4)?"]


@tool(cache_ttl=600)
def get_weather(
    city: str, date: datetime.date | None = None, unit: Literal["celsius", "fahrenheit"] = "celsius"
) -> dict:
    """Get the weather in a city.

    Args:
        date: As YYYY-MM-DD. Leave it out for today.
    """
    forecast = FORECASTS.get(city.split(",")[0].strip().lower())
    if forecast is None:
        raise ToolError(f"There is no forecast for {city}.")
    today = datetime.date.today()
    day_offset = ((date or today) - today).days
    if not 0 <= day_offset < len(forecast):
        raise ToolError(f"The forecast covers {len(forecast)} days from {today}.")
    celsius, sky = forecast[day_offset]
    temperature = celsius if unit == "celsius" else round(celsius * 1.8 + 32)
    return {"city": city, "date": date or today, "temperature": temperature, "unit": unit, "sky": sky}


def calculate(expression: str) -> float:
    """Work out arithmetic with + - * / ^ and brackets, such as (2 + 3) * 4."""
    match ast.parse(expression.strip().replace("^", "**")).body:
        case [ast.Expr(value=node)]:
            return round(_evaluate_node(node), 10)
    raise ToolError("Give one expression.")


def _evaluate_node(node: ast.expr) -> float:
    # Walk the AST instead of calling eval(), and reject every node that is not arithmetic.
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_node(operand)
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in OPERATORS:
            return OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right))
    raise ToolError("Use only numbers, + - * / ^ and brackets.")


def main(client, questions):
    toolbox = Toolbox([get_weather, calculate])
    for question in questions or QUESTIONS:
        print(f"\n> {question}")
        result = toolbox.run(client, question, temperature=0)
        for call in result.calls:
            print(f"  {call.name}({call.arguments}) -> {call.error or call.result}")
        print(result.text or f"(stopped: {result.status})")


if __name__ == "__main__":
    main(OpenAI(), sys.argv[1:])
