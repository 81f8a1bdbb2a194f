"""The command-line interface. Each command imports its dependencies only when it runs."""

import io
import sys
from typing import Annotated

import typer

import vgcn
from vgcn.cli import annotate, demo, evaluate, explain, graph, inspect, predict, reproduce, train
from vgcn.settings.option_format import use_cli_wording

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    annotate.annotate,
    graph.graph,
    inspect.inspect,
    train.train,
    evaluate.evaluate,
    predict.predict,
    explain.explain,
    reproduce.reproduce,
):
    app.command()(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(vgcn.__version__)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn images into Voronoi/Delaunay graphs and classify them with graph networks."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and report a `ValueError` or an `OSError` without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters that the terminal cannot encode instead of raising an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with use_cli_wording():
            # On Windows, Typer would glob every argument, including the regex in --group ".*".
            app(arguments, prog_name="vgcn", windows_expand_args=False)
    except ValueError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
        )
