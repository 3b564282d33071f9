"""Call logging, redaction of secrets and statistics."""

import logging
import time

import pytest
from pydantic import BaseModel, SecretStr

from surecall import Injected, Toolbox, tool
from surecall.errors import InvalidRequest
from surecall.toolbox import schema_tool
from tests.toolbox.mock_model import MockModel, get_tool_results, make_call


class Login(BaseModel):
    name: str
    phrase: SecretStr | None


def test_misspelled_name_in_redact_is_rejected():
    def pay(iban: str): ...
    def request_visa(passport: str, extra: dict): ...

    with pytest.raises(InvalidRequest, match=r"'ibna'.*Did you mean 'iban'"):
        Toolbox([tool(pay, redact=["ibna"])])
    assert Toolbox([tool(pay, redact=["IBAN", "swift"]), tool(request_visa, redact=["password"])])


def test_secrets_are_redacted_from_logs_and_errors(caplog):
    """Every secret value contains the marker "canary"."""

    @tool(redact=["iban"])
    def sign_in(login: Login, iban: str, apiKey: str, note: str, dsn: Injected[str]):
        secret_values = f"{login.phrase.get_secret_value()} {iban} {apiKey} {dsn}"
        url = "postgres://app:canary5@db?token=canary6"
        raise ValueError(f"refused {secret_values} at {url} with Bearer canary7canary7")

    valid_arguments = {
        "login": {"name": "ada", "phrase": "canary1"},
        "iban": "canary2",
        "apiKey": "canary3",
        "note": "sk-canary8canary8 for canary2",
    }
    model = MockModel(
        [
            make_call("sign_in", valid_arguments),
            make_call("sign_in", ibn="canary9"),
            make_call("sign\nin", iban="canary9"),
        ]
    )
    toolbox = Toolbox([sign_in], inject={"dsn": "canary4"}, log_arguments=True)
    with caplog.at_level(logging.INFO, "surecall"):
        result = toolbox.run(model.client, "Go.")
    assert "canary" not in caplog.text + "".join(get_tool_results(result))
    assert "ValueError: refused" in get_tool_results(result)[0]
    line = next(record.getMessage() for record in caplog.records if record.outcome == "exception")
    assert all(text in line for text in ("sign_in", "ValueError at", " ms", "ada"))
    assert all("\n" not in record.getMessage() for record in caplog.records)


def test_argument_values_are_not_logged_by_default(caplog):
    toolbox = Toolbox([tool(lambda note: 1, name="save")])
    with caplog.at_level(logging.INFO, "surecall"):
        toolbox.run(MockModel(make_call("save", note="canary")).client, "Go.")
    assert "save ok in" in caplog.text
    assert "canary" not in caplog.text + repr([vars(record) for record in caplog.records])


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        ({"passcode": "canary"}, "canary"),
        ({"userPin": "canary"}, "canary"),
        ({"api_tokens": ["canary"]}, "canary"),
        ({"note": "Basic YWRhOmNhbmFyeQ=="}, "YWRh"),
        ({"note": "-----BEGIN RSA PRIVATE KEY-----\ncanary\n-----END RSA PRIVATE KEY-----"}, "canary"),
        ({"salary": 98765.5}, "765"),
    ],
    ids=str,
)
def test_secret_is_redacted_from_the_error_text_and_the_argument_log(caplog, arguments, secret):
    def save(salary=0.0, **fields):
        raise ValueError(f"basic information for max_tokens=4096: {fields} {salary} {salary:,.2f}")

    definition = {"name": "save", "parameters": {"additionalProperties": True}}
    toolbox = Toolbox([schema_tool(definition, save, redact=["salary"])], log_arguments=True)
    with caplog.at_level(logging.INFO, "surecall"):
        (content,) = get_tool_results(toolbox.run(MockModel(make_call("save", arguments)).client, "Go."))
    assert "basic information for max_tokens=4096" in content
    assert secret not in content + caplog.text.rpartition(" ms: ")[2]


def test_stats_count_outcomes_per_tool():
    def invert(n: int):
        time.sleep(0.002)
        return 1 / n

    toolbox = Toolbox([invert])
    calls = [
        make_call("invert", n=1),
        make_call("invert", n=2),
        make_call("invert", n=0),
        make_call("invert"),
        make_call("absent"),
    ]
    toolbox.run(MockModel(calls).client, "Go.")
    stats = toolbox.stats()["invert"]
    assert (stats["count"], stats["success_rate"]) == (4, 0.5)
    assert stats["errors"] == {"exception": 1, "bad_arguments": 1}
    assert stats["latency_ms"]["median"] >= 2
    assert toolbox.stats()["(unknown)"]["errors"] == {"unknown_tool": 1}
