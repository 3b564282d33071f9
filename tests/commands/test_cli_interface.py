"""Pins the commands and flags, which Typer derives from function and parameter names."""

from pathlib import Path

from typer.main import get_command

from surecall.cli import app

# Recorded from surecall 0.1.0. Changing or removing a line breaks users' scripts.
EXPECTED_INTERFACE_PATH = Path(__file__).with_name("cli_interface.txt")


def describe_parameter(parameter):
    if parameter.param_type_name == "argument":
        parts = [f"<{(parameter.metavar or parameter.name).strip('[]').lower()}>"]
    else:
        parts = [*parameter.opts, *parameter.secondary_opts]
    for attribute in ("required", "multiple", "is_flag"):
        if getattr(parameter, attribute, False):
            parts.append(attribute)
    if parameter.nargs == -1:
        parts.append("variadic")
    for attribute in ("default", "min", "max", "envvar"):
        value = getattr(parameter, attribute, None)
        if value is not None:
            parts.append(f"{attribute}={value}")
    return " ".join(parts)


def describe_interface():
    """Return one line for each parameter of each command."""
    return [
        f"{name} {describe_parameter(parameter)}"
        for name, command in get_command(app).commands.items()
        for parameter in command.params
    ]


def test_commands_flags_and_defaults_match_the_released_interface():
    assert describe_interface() == EXPECTED_INTERFACE_PATH.read_text(encoding="utf-8").splitlines()
