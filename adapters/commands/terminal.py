"""Prints text from a model or a tool to the terminal."""

import re
from collections.abc import Sequence
from typing import Any

import typer

# Control and bidirectional characters, with which a model or a tool could spoof a confirmation prompt.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def print_escaped(text: str, **style: Any) -> None:
    """Print `text` with each unsafe character replaced by its backslash escape."""
    escaped = _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0]).strip("'"), text.replace("\r\n", "\n"))
    typer.secho(escaped, **style)


def print_withheld_call(name: str, arguments: str, missing_arguments: Sequence[str]) -> None:
    """Report a withheld call on stderr. `missing_arguments` is empty if the call was not requested."""
    reason = (
        f"no value was given for {', '.join(missing_arguments)}" if missing_arguments else "not requested"
    )
    print_escaped(f"Withheld {name}({arguments}): {reason}.", fg="yellow", err=True)
