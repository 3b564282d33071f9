"""Python functions as tools: schemas, argument validation and injected parameters."""

import contextlib
import datetime
import enum
import functools
import json
import sqlite3
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from surecall import Injected, Toolbox, tool
from surecall.errors import InvalidRequest
from surecall.toolbox import schema_tool
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call


class Size(enum.Enum):
    SMALL = "small"


class Stop(BaseModel):
    city: str
    day: datetime.date


def get_definition(function):
    return Toolbox([function]).definitions()[0]["function"]


def run_single_call(function, arguments, **options):
    toolbox = Toolbox([function])
    return toolbox.run(
        MockModel(make_call(toolbox.tools[0].name, arguments)).client, "Go.", user="alice", **options
    )


def test_the_schema_comes_from_hints_and_docstring():
    def get_weather(
        city: str, unit: Literal["c", "f"] = "c", days: Annotated[int, Field(ge=1)] = 1
    ) -> "UndefinedType":  # noqa: F821
        """Current weather.

        Args:
            city: 城市名称。
        """

    assert get_definition(get_weather) == {
        "name": "get_weather",
        "description": "Current weather.",
        "parameters": {
            "type": "object",
            "additionalProperties": False,
            "required": ["city"],
            "properties": {
                "city": {"type": "string", "description": "城市名称。"},
                "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
                "days": {"type": "integer", "minimum": 1, "default": 1},
            },
        },
    }


def test_arguments_arrive_as_their_declared_types():
    def book(
        amount: Decimal, /, size: Size, stops: list[Stop], schema: "tuple[int, int]", _id: int = Field(7)
    ):
        return amount, size, stops, schema, _id

    stops = '[{"city": "Oslo", "day": "2027-03-01"}]'
    result = run_single_call(
        book, f'{{"amount": 12345678901234567.89, "size": "small", "stops": {stops}, "schema": [1, 2]}}'
    )
    stop = Stop(city="Oslo", day=datetime.date(2027, 3, 1))
    assert result.calls[0].result == (Decimal("12345678901234567.89"), Size.SMALL, [stop], (1, 2), 7)
    assert json.loads(get_tool_results(result)[0])[:2] == ["12345678901234567.89", "small"]


@pytest.mark.parametrize(
    "arguments",
    [
        *('{"n": "x"}', "{}", '{"n": 1, "m": 2}', '{"n": 1', "[1]", '{"n": 1, "n": 2}', '{"n": NaN}'),
        *('{"n": 1e999}', '{"n": "\\ud800"}', '{"n": ' + "[" * 5000 + "]" * 5000 + "}"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("from_schema", [False, True])
def test_invalid_arguments_never_reach_the_tool(arguments, from_schema):
    def halve(n: float):
        pytest.fail("ran")

    result = run_single_call(schema_tool(get_definition(halve), halve) if from_schema else halve, arguments)
    assert get_outcomes(result) == ["bad_arguments"]
    assert "Invalid arguments" in json.loads(get_tool_results(result)[0])["error"]


def test_injected_values_are_hidden_and_cannot_be_supplied_by_the_model():
    def list_orders(status: str, user_id: Injected[str], db: Injected[sqlite3.Connection] | None = None):
        return f"{status} {user_id.upper()} {db}"

    model = MockModel(
        [make_call("list_orders", status="open"), make_call("list_orders", status="open", user_id="bob")]
    )
    result = Toolbox([list_orders], inject={"db": 5}).run(model.client, "Go.", inject={"user_id": "alice"})
    assert get_tool_results(result)[0] == "open ALICE 5"
    assert get_outcomes(result) == ["ok", "bad_arguments"]
    assert not any(word in json.dumps(model.requests[0]) for word in ("user_id", "alice", '"db"'))


def test_injection_errors_are_raised_before_the_first_request():
    def with_injected(user_id: Injected[str]): ...
    def without_injected(user_id: str): ...
    def with_connection(db: sqlite3.Connection): ...

    with pytest.raises(InvalidRequest, match="needs inject"):
        Toolbox([with_injected]).run(None, "Go.")
    with pytest.raises(InvalidRequest, match="lets the model choose"):
        Toolbox([without_injected]).run(None, "Go.", inject={"user_id": "alice"})
    with pytest.raises(InvalidRequest, match="Injected"):
        Toolbox([with_connection])


def test_a_partial_hides_bound_arguments_and_keeps_the_tool_config():
    @tool(confirm=True)
    def pay(amount: int, account: str):
        return account

    bound = functools.partial(pay, account="alice")
    assert list(get_definition(bound)["parameters"]["properties"]) == ["amount"]
    assert run_single_call(bound, {"amount": 1}).status == "paused"
    assert get_tool_results(run_single_call(bound, {"amount": 1}, confirm=lambda _: True)) == ["alice"]
    assert pay(1, "bob") == "bob"


def test_methods_and_callable_objects_are_tools():
    class Counter:
        """Adds to the count."""

        count = 10

        @tool(confirm=True)
        async def __call__(self, by: "Size"):
            return self.count

        @tool(permission="read")
        def get_count(self, plus: int):
            return self.count + plus

        @tool(confirm=True)
        @staticmethod
        def double(n: int):
            return 2 * n

    assert (get_definition(Counter())["name"], get_definition(Counter())["description"]) == (
        "Counter",
        "Adds to the count.",
    )
    assert run_single_call(Counter(), {"by": "small"}).status == "paused"
    assert get_tool_results(run_single_call(Counter(), {"by": "small"}, confirm=lambda _: True)) == ["10"]
    assert get_tool_results(run_single_call(Counter().get_count, {"plus": 1}, permissions={"read"})) == ["11"]
    assert get_outcomes(run_single_call(Counter().get_count, {"plus": 1})) == ["forbidden"]
    assert run_single_call(Counter().double, {"n": 1}).status == "paused"


def test_a_long_number_stays_a_number_where_no_type_is_declared():
    assert (
        run_single_call(tool(lambda x: x, name="identity"), '{"x": 0.50000000000000000001}').calls[0].result
        == 0.5
    )


def test_examples_are_validated_and_added_to_the_description():
    def find(city: str):
        """Finds a city."""

    description = get_definition(tool(find, examples=[("北京在哪？", {"city": "北京"})]))["description"]
    assert description == 'Finds a city.\nExample: for "北京在哪？" the arguments are {"city": "北京"}'
    with pytest.raises(InvalidRequest, match="example"):
        Toolbox([tool(find, examples=[("Where?", {"town": "Oslo"})])])
    with pytest.raises(InvalidRequest, match="is already in use"):
        Toolbox([find, find])


def test_any_return_value_is_serialized_for_the_model():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute("SELECT '晴' AS sky").fetchone()
    circular_list = []
    circular_list.append(circular_list)
    for value, expected_text in [
        (row, '{"sky": "晴"}'),
        (None, "null"),
        (json.dumps(["晴😀", "\\u6674", "\0", 1.5]), r'["晴😀", "\\u6674", "\u0000", 1.5]'),
        (r"C:\u6674", r"C:\u6674"),
        ((number for number in (1, 2)), "[1, 2]"),
        ({"x": float("nan")}, '{"x": "NaN"}'),
        (circular_list, "[[...]]"),
        (b"\xff", "b'\\xff'"),
        ("a\ud800", "a?"),
    ]:
        return_value = tool(functools.partial(lambda value: value, value=value), name="return_value")
        assert get_tool_results(run_single_call(return_value, {})) == [expected_text]


def test_the_model_cannot_choose_an_injected_value_after_a_declaration_error():
    class Query(BaseModel):
        user_id: Injected[str]

    def with_injected(user_id: Injected[str]): ...
    def without_injected(user_id: str): ...
    def with_nested_injected(query: Query): ...

    run_options = {"inject": {"user_id": "alice"}}
    with pytest.raises(InvalidRequest, match="'without_injected' lets the model choose"):
        Toolbox([with_injected, without_injected]).run(None, "Go.", **run_options)
    with pytest.raises(InvalidRequest, match="own parameters"):
        Toolbox([with_nested_injected])
    undeclared = schema_tool({"name": "get_user"}, lambda user_id: user_id, injected=["user_id"])
    assert get_outcomes(run_single_call(undeclared, {"user_id": "bob"}, **run_options)) == ["bad_arguments"]
    assert get_tool_results(run_single_call(undeclared, {}, **run_options)) == ["alice"]


def test_an_injected_type_need_not_be_importable():
    def get_user(db: "Injected[UndefinedType]", user: Injected["UndefinedType"]):  # noqa: F821
        return db + user

    assert get_tool_results(run_single_call(get_user, {}, inject={"db": "a", "user": "b"})) == ["ab"]


def test_a_decorator_that_drops_the_tool_config_is_rejected():
    def decorate_without_wraps(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @decorate_without_wraps
    @tool(confirm=True)
    def wipe(): ...

    with pytest.raises(InvalidRequest, match="hides the @tool options of 'wipe'"):
        Toolbox([wipe])


def test_an_ordinary_sqlite_connection_can_be_injected_and_a_slow_query_times_out(run_toolbox):
    def select_one(db: Injected[sqlite3.Connection]):
        return db.execute("SELECT 1")

    @tool(timeout=0.05)
    def select_forever(db: Injected[sqlite3.Connection]):
        return db.execute(
            "WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
        ).fetchall()

    toolbox = Toolbox([select_one, select_forever, tool(select_one, name="confirmed", confirm=True)])
    model = MockModel([make_call("select_one"), make_call("select_forever"), make_call("confirmed")])
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        result = run_toolbox(toolbox, model, "Go.", inject={"db": db}, confirm=lambda _: True)
    assert (get_outcomes(result), get_tool_results(result)[::2]) == (["ok", "timeout", "ok"], ["[[1]]"] * 2)


def test_generators_are_consumed():
    async def async_generator():
        yield 1

    def failing_generator():
        yield int("x")

    assert run_single_call(async_generator, {}).calls[0].result == [1]
    assert get_outcomes(run_single_call(failing_generator, {})) == ["exception"]


class GuardedAccount:
    @tool(confirm=True, permission="pay")
    def pay(self, amount: int):
        return amount

    @tool(confirm=True, permission="pay")
    def __call__(self, amount: int):
        return amount


class PlainOverride(GuardedAccount):
    def pay(self, amount: int):
        return super().pay(amount)

    def __call__(self, amount: int):
        return super().__call__(amount)


class ConfiguredOverride(PlainOverride):
    @tool(timeout=5)
    def pay(self, amount: int):
        return super().pay(amount)


@pytest.mark.parametrize(
    "override",
    [
        PlainOverride().pay,
        PlainOverride(),
        ConfiguredOverride().pay,
        functools.partial(ConfiguredOverride().pay),
        functools.cache(ConfiguredOverride().pay),
        tool(PlainOverride().pay, name="transfer"),
    ],
    ids=["method", "callable", "configured", "partial", "wrapped", "renamed"],
)
def test_an_override_inherits_confirm_and_permission(override):
    assert get_outcomes(run_single_call(override, {"amount": 1})) == ["forbidden"]
    assert run_single_call(override, {"amount": 1}, permissions={"pay"}).status == "paused"


def test_an_inherited_guard_can_be_removed_explicitly():
    unguarded = tool(PlainOverride().pay, confirm=False, permission=None)
    assert get_outcomes(run_single_call(unguarded, {"amount": 1})) == ["ok"]
