"""The `samplecx` command. The subcommands import the library lazily, so `--help` does not load NumPy."""

import re
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import samplecx
from samplecx.cli import claims, estimate, output, terminal
from samplecx.errors import InputError
from samplecx.formatting import unescape_text

app = typer.Typer(
    help="How many rollouts does a gradient need, and does a claimed bound hold?",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(estimate.commands)
app.add_typer(claims.commands)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    # `main` decodes the arguments before they are parsed.
    escaped: Annotated[bool, typer.Option("--escaped", help=r"Decode escapes such as \t in later arguments.")] = False,
) -> None:
    if version:
        print(f"samplecx {samplecx.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _describe_input_error(error: Exception, arguments: list[str]) -> str | None:
    """Return the message for `error` if the user's input caused it, or None if it is an internal error."""
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, OSError) and isinstance(error.filename, str | Path):
        # An argument contains a path as PATH, as NAME=PATH or as PATH:NAME.
        names = [name for argument in arguments for name in (argument, *re.split("[=:]", argument)) if name]
        if any(Path(error.filename).absolute().is_relative_to(Path(name).absolute()) for name in names):
            return f"cannot access {error.filename}: {error.strerror}"
    return str(error) if isinstance(error, InputError) else None


def main() -> None:
    """Run the CLI. Exit with status 2 and one line on invalid input, or 1 and a traceback on an internal error."""
    arguments = sys.argv[1:]
    with terminal.guard_streams() as stdout, terminal.print_diagnostics():
        try:
            if arguments[:1] == ["--escaped"]:
                arguments = list(map(unescape_text, arguments[1:]))
            exit_status = app(arguments, standalone_mode=False)
            stdout.raise_write_error()
        except KeyboardInterrupt, typer.Abort:
            exit_status = output.INTERRUPTED_STATUS
        except Exception as error:  # the interpreter would print the traceback without escaping control characters
            if (message := _describe_input_error(error, arguments)) is None:
                terminal.print_error(*traceback.format_exc().rstrip("\n").split("\n"))
                sys.exit(1)
            terminal.print_error(f"samplecx: {' '.join(message.split())}")
            exit_status = 2
    sys.exit(exit_status)
