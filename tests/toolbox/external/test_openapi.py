"""`openapi_tools`, against a mock HTTP service."""

import json
import logging
import uuid
from urllib.parse import unquote_plus

import pytest

from surecall import Toolbox
from surecall.errors import InvalidRequest
from surecall.toolbox import openapi_tools
from surecall.toolbox.external.openapi_document import read_document
from tests.toolbox.external.mock_service import SHOP_DOCUMENT_PATH, run_mock_service
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call

service = pytest.fixture(run_mock_service, name="service")
other_service = pytest.fixture(run_mock_service, name="other_service")


@pytest.fixture
def shop_toolbox(service):
    credentials = {"headers": {"Authorization": "Bearer secret-one"}, "query": {"key": "secret-two"}}
    with Toolbox(
        [openapi_tools(SHOP_DOCUMENT_PATH, base_url=f"{service.url}/api/", **credentials)]
    ) as toolbox:
        yield toolbox


def run_calls(toolbox, *calls):
    return toolbox.run(MockModel(*calls).client, "Go.", confirm=lambda _: True)


def test_operations_become_tools_and_writes_require_confirmation(shop_toolbox):
    assert {tool.name: tool.rules.confirm for tool in shop_toolbox.tools} == {
        "getOrder": False,
        "put_orders_id": True,
        "refund": True,
    }
    properties = shop_toolbox.tools[0].parameters["properties"]
    assert list(properties) == ["id_path", "id_query", "tags", "sort", "filter", "country", "X-Note", "theme"]
    assert properties["country"]["enum"] == ["NO", "SE", "2027-01-01", "12:30"]


def test_arguments_are_encoded_for_their_location(shop_toolbox, service):
    arguments = {
        "id_path": "a/b?c=d#e%中",
        "tags": ["x&key=1", "y"],
        "sort": ["a", "b"],
        "filter": {"new": True},
    }
    result = run_calls(
        shop_toolbox,
        make_call("getOrder", arguments | {"X-Note": "中 文", "theme": "a; admin=1"}),
        make_call("getOrder", id_path="1"),
    )
    (_, path, headers, _), (_, _, second_headers, _) = service.requests
    assert path.split("?") == [
        "/api/orders/a%2Fb%3Fc%3Dd%23e%25%E4%B8%AD",
        "tags=x%26key%3D1&tags=y&sort=a%2Cb&new=true&key=secret-two",
    ]
    assert headers["X-Note"].encode("latin-1").decode() == "中 文"
    assert (headers["Cookie"], headers["Authorization"]) == ("theme=a%3B%20admin%3D1", "Bearer secret-one")
    assert second_headers["Cookie"] is None
    assert get_tool_results(result)[0] == '{"ok": "好"}'


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            {"id_path": value}
            for value in ("..", ".", "", "../users", "..\\users", "%2e%2e/users", "..;/x", "1/refund")
        ),
        *(
            {"X-Note": "a\r\nX-Admin: 1"},
            {"filter": {"key": "mine"}},
            {"Authorization": "mine"},
            {"country": False},
        ),
    ],
    ids=str,
)
def test_arguments_that_would_change_the_request_are_rejected(shop_toolbox, service, arguments):
    assert get_outcomes(run_calls(shop_toolbox, make_call("getOrder", {"id_path": "1", **arguments}))) == [
        "bad_arguments"
    ]
    assert not service.requests


def test_bodies_follow_the_documents_schemas(shop_toolbox, service):
    order = {"total": 1, "title": None, "parts": [{"total": 2}]}
    invalid_call = make_call("put_orders_id", id="1", body={"total": 1, "parts": [{"total": 0}]})
    result = run_calls(
        shop_toolbox,
        make_call("put_orders_id", id="1", body=order),
        invalid_call,
        make_call("refund", id="1", body={"why": "a&b"}),
    )
    assert get_outcomes(result) == ["ok", "bad_arguments", "ok"]
    assert [(request.method, request.body) for request in service.requests] == [
        ("PUT", json.dumps(order)),
        ("POST", "why=a%26b"),
    ]


def test_a_redirect_is_followed_only_within_the_same_origin(shop_toolbox, service, other_service):
    service.responses = [(307, {"Location": "/api/orders/2"}, ""), (302, {"Location": other_service.url}, "")]
    assert get_outcomes(run_calls(shop_toolbox, make_call("getOrder", id_path="1"))) == ["tool_error"]
    assert (len(service.requests), other_service.requests) == (2, [])


def test_failures_are_reported_without_credentials(shop_toolbox, service, caplog):
    service.responses = [(401, {}, "secret-one and secret-two have expired"), (None, {}, ""), (504, {}, "")]
    with caplog.at_level(logging.INFO):
        result = run_calls(
            shop_toolbox,
            make_call("getOrder", id_path="1"),
            make_call("refund", id="1"),
            make_call("refund", id="2"),
        )
    assert "HTTP 401" in get_tool_results(result)[0]
    assert ["outcome is unknown" in text for text in get_tool_results(result)] == [False, True, True]
    assert "secret" not in caplog.text + "".join(get_tool_results(result))


def test_an_openapi_3_1_json_file_supplies_the_server_url(service, tmp_path, caplog):
    parameter = {"name": "n", "in": "query", "schema": {"type": ["integer", "null"], "exclusiveMinimum": 0}}
    document = {
        "openapi": "3.1.0",
        "servers": [{"url": service.url + "/{version}", "variables": {"version": {"default": "v2"}}}],
        "paths": {
            "/count": {"get": {"parameters": [parameter]}, "post": {"requestBody": {"$ref": "other.json"}}}
        },
    }
    (tmp_path / "api.json").write_text(json.dumps(document), encoding="utf-8-sig")
    with Toolbox(openapi_tools(tmp_path / "api.json")) as toolbox:
        result = run_calls(toolbox, *(make_call("get_count", n=n) for n in (1, None, 0)))
    assert get_outcomes(result) == ["ok", "ok", "bad_arguments"]
    assert [request.path for request in service.requests] == ["/v2/count?n=1", "/v2/count"]
    assert "post_count cannot be used" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("swagger: '2.0'", "not OpenAPI 3.0 or 3.1"),
        ("a: [", "not JSON or YAML"),
        ("openapi: 3.0.0\npaths: [a]", "malformed"),
        ("paths:\n  /a: {get: {}}\n  /a: {post: {}}", "'/a' appears again at line 3"),
        ("openapi: 3.0.0", "no operations"),
        (
            "openapi: 3.0.0\nservers: [{url: 'http://a.test'}]\n"
            "paths: {/a: {get: {parameters: [{name: a, in: body}]}}}",
            "not 'body'",
        ),
        (SHOP_DOCUMENT_PATH.read_text(encoding="utf-8"), "base_url"),
    ],
    ids=lambda text: text[:16],
)
def test_an_invalid_file_raises_an_error_with_the_cause(tmp_path, text, expected_error):
    (tmp_path / "api.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InvalidRequest, match=expected_error):
        openapi_tools(tmp_path / "api.yaml")


def test_an_injected_value_fills_every_location_or_the_tool_is_skipped(service, caplog):
    def make_path_item(fields, *locations):
        body = {"content": {"application/json": {"schema": {"properties": fields, "required": [*fields]}}}}
        return {
            "post": {
                "requestBody": body,
                "parameters": [{"name": "user", "in": location} for location in locations],
            }
        }

    paths = {
        "/pay/{user}": make_path_item({"user": {}, "sum": {}}, "path", "query"),
        "/deep": make_path_item({"for": {"properties": {"user": {}}}}),
    }
    tools = openapi_tools({"openapi": "3.1.0", "paths": paths}, base_url=service.url, injected=["user"])
    user_id = uuid.UUID(int=7)
    with Toolbox(tools, inject={"user": user_id}) as toolbox:
        bodies = [{"sum": 1}, {"sum": 1, "user": "bob"}, {"sum": 1, "User": "bob"}]
        result = run_calls(toolbox, [make_call("post_pay_user", body=body) for body in bodies])
        with pytest.raises(InvalidRequest, match="needs inject"):
            toolbox.run(None, "Go.", inject={"user": None})
    assert get_outcomes(result) == ["ok", "bad_arguments", "bad_arguments"]
    assert [(request.path, request.body) for request in service.requests] == [
        (f"/pay/{user_id}?user={user_id}", f'{{"sum": 1, "user": "{user_id}"}}')
    ]
    assert ["user" in json.dumps(tool.parameters) for tool in tools] == [False]
    assert "post_deep cannot be used. The model would choose 'user'" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["api.yaml", "api.JSON"])
def test_files_with_a_bom_and_crlf_parse_identically(tmp_path, encoding, name):
    document = read_document(SHOP_DOCUMENT_PATH, "")
    text = (
        SHOP_DOCUMENT_PATH.read_text(encoding="utf-8")
        if "yaml" in name
        else json.dumps(document, indent="\t", ensure_ascii=False)
    )
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read_document(tmp_path / name, "") == document


def test_a_url_as_the_source_raises_an_error_with_a_hint(service):
    with pytest.raises(InvalidRequest, match="Save the document to a file"):
        openapi_tools(f"{service.url}/openapi.json")


def make_document_with_reference(reference, schemas):
    parameter = {"name": "value", "in": "query", "schema": {"type": "array", "items": {"$ref": reference}}}
    paths = {"/items": {"get": {"parameters": [parameter]}}}
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}


def test_a_reference_is_resolved_as_an_escaped_json_pointer(service):
    schemas = {"a/b~c d": {"allOf": [{"type": "integer", "nullable": True}]}}
    document = make_document_with_reference("#/components/schemas/a~1b~0c%20d/allOf/0", schemas)
    with openapi_tools(document, base_url=service.url) as tools:
        assert tools[0].parameters["$defs"] == {"0": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}


@pytest.mark.parametrize("pointer", ["Missing", "Item/allOf/1", "Item/allOf/first", "Item/maxItems/0"])
def test_a_dangling_reference_is_named_in_the_error(service, pointer):
    schemas = {"Item": {"allOf": [{}], "maxItems": 1}}
    document = make_document_with_reference(f"#/components/schemas/{pointer}", schemas)
    with pytest.raises(InvalidRequest, match=f"{pointer}' does not exist"):
        openapi_tools(document, base_url=service.url)


def build_body_toolbox(service, media, media_type="application/json", schemas=None, **options):
    operation = {"operationId": "send", "requestBody": {"content": {media_type: media}}}
    document = {"openapi": "3.1.0", "paths": {"/a": {"post": operation}}, "components": {"schemas": schemas}}
    return Toolbox(openapi_tools(document, base_url=service.url, **options), inject={"user": "alice"})


@pytest.mark.parametrize("media_type", ["application/json", "application/x-www-form-urlencoded"])
def test_numbers_are_exact_in_both_directions(service, media_type):
    number = "1.123456789012345678"
    service.responses = [(200, {}, f'{{"rate": {number}}}')]
    with build_body_toolbox(service, {}, media_type) as toolbox:
        result = run_calls(toolbox, make_call("send", f'{{"body": {{"n": {number}}}}}'))
    assert service.requests[0].body == (f'{{"n": {number}}}' if "json" in media_type else f"n={number}")
    assert get_tool_results(result) == [f'{{"rate": {number}}}']


@pytest.mark.parametrize(
    ("encoding", "value", "expected"),
    [
        ({"style": "deepObject", "explode": True}, {"plan": "pro"}, "field[plan]=pro"),
        ({"style": "deepObject"}, [{"price": {"id": 1}}, "x"], "field[0][price][id]=1&field[1]=x"),
        ({"explode": True}, {"plan": "pro"}, "plan=pro"),
        ({"explode": False}, ["a", "b"], "field=a,b"),
        ({"style": "pipeDelimited"}, ["a", "b"], "field=a|b"),
        ({"contentType": "application/json"}, ["a"], 'field=["a"]'),
        ({}, ["a", "b"], "field=a&field=b"),
        ({}, {"plan": "pro"}, 'field={"plan": "pro"}'),
    ],
    ids=str,
)
def test_a_form_field_follows_its_encoding(service, encoding, value, expected):
    media = {"encoding": {"field": encoding}}
    with build_body_toolbox(service, media, "application/x-www-form-urlencoded") as toolbox:
        run_calls(toolbox, make_call("send", body={"field": value}))
    assert unquote_plus(service.requests[0].body) == expected


def test_a_multipart_field_has_its_content_type(service):
    media = {"encoding": {"page": {"contentType": "text/html"}}}
    with build_body_toolbox(service, media, "multipart/form-data") as toolbox:
        run_calls(toolbox, make_call("send", body={"page": "<p>", "owner": {"id": 1}}))
    assert "Content-Type: text/html\r\n\r\n<p>" in service.requests[0].body
    assert 'Content-Type: application/json\r\n\r\n{"id": 1}' in service.requests[0].body


def test_an_exploded_form_field_cannot_override_an_injected_field(service):
    media = {"schema": {"properties": {"user": {}, "extra": {}}}, "encoding": {"extra": {"explode": True}}}
    with build_body_toolbox(
        service, media, "application/x-www-form-urlencoded", injected=["user"]
    ) as toolbox:
        assert get_outcomes(run_calls(toolbox, make_call("send", body={"extra": {"user": "bob"}}))) == [
            "bad_arguments"
        ]


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"$ref": "#/components/schemas/Base"}, {"required": ["id", "name"]}]},
        {"allOf": [{"$ref": "#/components/schemas/Strict"}, {"$ref": "#/components/schemas/Base"}]},
        {"allOf": [{"$ref": "#/components/schemas/Base"}], "required": ["id", "name"]},
    ],
)
def test_a_read_only_field_is_not_required_by_another_schema_of_its_object(service, schema):
    schemas = {
        "Base": {
            "properties": {
                "id": {"readOnly": True},
                "name": {},
                "owner": {"$ref": "#/components/schemas/Strict"},
            }
        },
        "Strict": {"required": ["id", "name"]},
    }
    bodies = [{"name": "a"}, {}, {"name": "a", "owner": {"name": "b"}}]
    with build_body_toolbox(service, {"schema": schema}, schemas=schemas) as toolbox:
        result = run_calls(toolbox, [make_call("send", body=body) for body in bodies])
    assert get_outcomes(result) == ["ok", "bad_arguments", "bad_arguments"]


def test_a_yaml_mapping_may_override_merged_keys_and_repeat_an_equal_value(tmp_path):
    text = "openapi: 3.0.0\nopenapi: 3.0.0\na: &a {n: 1}\nb: &b {<<: *a, n: 2}\nc: {<<: *b}"
    (tmp_path / "api.yaml").write_text(text, encoding="utf-8")
    assert read_document(tmp_path / "api.yaml", "")["c"] == {"n": 2}


@pytest.mark.parametrize(("redirect_count", "expected_outcome"), [(5, "ok"), (6, "tool_error")])
def test_five_redirects_are_followed(shop_toolbox, service, redirect_count, expected_outcome):
    service.responses = [(307, {"Location": "/api/orders/2"}, "")] * redirect_count
    assert get_outcomes(run_calls(shop_toolbox, make_call("getOrder", id_path="1"))) == [expected_outcome]
