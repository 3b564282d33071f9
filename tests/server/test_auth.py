"""The API key, and the checks against web pages on a server without one."""

import pytest
from starlette.testclient import TestClient

from surecall.engines.options import Options
from surecall.errors import InvalidRequest
from surecall.server.app import create_app
from surecall.server.settings import Settings
from surecall.testing import ScriptedEngine
from tests.server.live_server import CHAT, MESSAGES, PATHS, build_request_body, run_test_server


@pytest.fixture(scope="module")
def server_with_key():
    with run_test_server(ScriptedEngine(lambda prompt: "Hello."), api_key="secret\n") as client:
        yield client


@pytest.fixture(scope="module")
def server_without_key():
    with run_test_server(ScriptedEngine(lambda prompt: "Hello."), allowed_hosts=["Models.test"]) as client:
        yield client


@pytest.mark.parametrize("path", [*PATHS, "/v1/models", "/metrics", "/index.html", "/health/more"])
def test_every_path_except_health_and_the_playground_requires_the_key(server_with_key, path):
    assert server_with_key.get("/health").json() == {"status": "ok"}
    assert server_with_key.get(path).status_code == 401
    assert server_with_key.post(path, json={}).status_code == 401


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"authorization": "Bearer secret"}, 200),
        ({"authorization": "bearer secret"}, 200),
        ({"x-api-key": "secret"}, 200),
        ({"authorization": "Bearer other", "x-api-key": "secret"}, 200),
        ({"authorization": "Bearer secret", "host": "any.test", "origin": "https://any.test"}, 200),
        ({"authorization": "Basic secret"}, 401),
        ({"authorization": "Bearer secre"}, 401),
        ({"authorization": "Bearer"}, 401),
        ({"x-api-key": "sécret".encode()}, 401),
    ],
)
def test_key_is_read_from_bearer_token_or_x_api_key(server_with_key, headers, expected_status):
    response = server_with_key.post(CHAT, json=build_request_body(CHAT), headers=headers)
    assert response.status_code == expected_status


def test_auth_error_uses_the_error_format_of_the_protocol(server_with_key):
    assert server_with_key.post(CHAT).json()["error"]["code"] == "invalid_api_key"
    body = server_with_key.post(MESSAGES).json()
    assert (body["type"], body["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.test"},
        {"origin": "null"},
        {"origin": "http://localhost:3000"},
        {"sec-fetch-site": "cross-site"},
        {"content-type": "text/plain;charset=UTF-8"},
        {"host": "rebound.test:8000"},
        {"host": "localhost.page.test"},
        {"host": "127.0.0.1.page.test"},
    ],
)
def test_server_without_key_rejects_web_pages(server_without_key, headers):
    for method, path in (("POST", CHAT), ("OPTIONS", CHAT), ("GET", "/v1/models"), ("GET", "/metrics")):
        response = server_without_key.request(method, path, json=build_request_body(CHAT), headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "LOCALHOST:8000"},
        {"host": "[::1]:8000"},
        {"host": "models.test"},
        {"sec-fetch-site": "none"},
        {"content-type": "application/x-www-form-urlencoded"},  # curl -d
        {"authorization": "Bearer anything"},
    ],
)
def test_server_without_key_accepts_other_clients(server_without_key, headers):
    assert server_without_key.post(CHAT, json=build_request_body(CHAT), headers=headers).status_code == 200


@pytest.mark.parametrize(
    "settings", [{"api_key": ""}, {"api_key": " "}, {"api_key": "k", "no_api_key": True}]
)
def test_blank_or_conflicting_api_key_is_rejected(settings):
    with pytest.raises(InvalidRequest, match="key"):
        Settings(**settings)


def test_server_without_key_accepts_its_own_origin_unless_the_host_is_rebound(server_without_key):
    def post_from_page(host):
        headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        return server_without_key.post(CHAT, json=build_request_body(CHAT), headers=headers)

    assert post_from_page("localhost:8000").status_code == 200
    assert post_from_page("rebound.test:8000").status_code == 403


@pytest.mark.parametrize("api_key", [None, "secret"])
def test_only_allowed_origins_get_cors_headers(api_key):
    engine = ScriptedEngine(lambda prompt: "Hello.")
    with run_test_server(engine, api_key=api_key, allowed_origins=["HTTPS://app.test:443/"]) as client:
        for origin, is_allowed in (("https://app.test", True), ("https://app.test.other.test", False)):
            client.headers = {"origin": origin, "sec-fetch-site": "cross-site"}
            preflight = client.options(CHAT, headers={"access-control-request-method": "POST"})
            response = client.post(CHAT, json=build_request_body(CHAT), headers={"x-api-key": "secret"})
            assert (preflight.status_code == 200) == is_allowed
            assert response.headers.get("access-control-allow-origin") == (origin if is_allowed else None)
            assert response.status_code == (200 if is_allowed or api_key else 403)


@pytest.mark.parametrize("origin", ["*", "null", "app.test", "https://app.test/chat", "https://*.app.test"])
def test_invalid_or_unsafe_origin_is_rejected(origin):
    with pytest.raises(InvalidRequest, match="--allow-origin"):
        Settings(allowed_origins=[origin])


def test_playground_needs_no_key_and_cannot_be_framed(server_with_key):
    response = server_with_key.get("/")
    assert "<title>surecall playground</title>" in response.text
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("client_host", "no_api_key", "expected_status"),
    [("192.0.2.1", False, 403), ("192.0.2.1", True, 200), ("::ffff:127.0.0.1", False, 200)],
)
def test_embedded_app_without_key_rejects_other_machines(client_host, no_api_key, expected_status):
    app = create_app(Options(engine=ScriptedEngine([])), Settings(no_api_key=no_api_key))
    client = TestClient(app, base_url="http://localhost", client=(client_host, 1))  # opens no socket
    assert client.get("/v1/models").status_code == expected_status
