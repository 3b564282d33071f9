"""The entry point of the `surecall` command."""

import atexit
import gc
import sys

import typer

from .commands.batch import batch_command
from .commands.call import call_command
from .commands.chat import chat_command
from .commands.check import check_command
from .commands.eval import eval_command
from .commands.serve import serve_command
from .commands.tune import tune_command
from .errors import SurecallError

app = typer.Typer(
    help="Schema-valid tool calls from open models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("call")(call_command)
app.command("chat")(chat_command)
app.command("serve")(serve_command)
app.command("batch")(batch_command)
app.command("eval")(eval_command)
app.command("tune")(tune_command)
app.command("check")(check_command)


def main() -> None:
    """Run the CLI. An expected error exits with a message instead of a traceback."""
    atexit.register(gc.freeze)  # the collections at exit would scan all of torch and transformers
    try:
        app()
    except Exception as error:
        # Imported here to keep `surecall --help` fast.
        from jinja2 import TemplateError
        from openai import APIError

        if isinstance(error, APIError):
            message = error.body.get("message") if isinstance(error.body, dict) else error.message
        elif isinstance(error, SurecallError | OSError):
            message = str(error)
        elif isinstance(error, TemplateError):
            message = f"Cannot render {getattr(error, 'filename', None) or 'a prompt'}: {error.message}."
        else:
            raise
        sys.exit(f"surecall: {message}")
