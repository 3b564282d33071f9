"""Prompt overrides from a user directory."""

import openai
import pytest

from tests.chat_requests import WEATHER_TOOL, create_completion, create_scripted_client


def test_override_supports_bom_crlf_and_includes(tmp_path):
    (tmp_path / "generic_tools.jinja").write_bytes(b'\xef\xbb\xbfOne\r\n{% include "_part.jinja" %}\r\n')
    (tmp_path / "_part.jinja").write_text("{{ tools[0].name }}")
    (tmp_path / "notes.txt").write_text("Not a prompt.")
    client, engine = create_scripted_client("Hi", prompts=tmp_path)
    create_completion(client, tools=[WEATHER_TOOL])
    assert "\n\nOne\nget_weather<|im_end|>" in engine.prompts[0]


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("generic_tool.jinja", b"", "overrides no prompt"),
        ("Generic_Tools.jinja.txt", b"", "overrides no prompt"),
        ("declined.jinja", b"{% if %}", "not a Jinja template"),
        ("declined.jinja", "Hi".encode("utf-16"), "in UTF-8"),
        ("generic_tools.jinja", b"{{ functions }}", "'functions' is undefined"),
    ],
)
def test_invalid_override_error_names_the_file(tmp_path, name, content, expected_error):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(openai.BadRequestError, match=f"{name}.*{expected_error}"):
        create_completion(create_scripted_client("Hi", prompts=tmp_path)[0], tools=[WEATHER_TOOL])
