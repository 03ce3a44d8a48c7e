"""The `qmix` command: its options, and errors as one line. Nothing here imports JAX."""

import atexit
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from qmix.cli.options import ALL, Common, Completing, Family, Json

app = typer.Typer(
    help="Maximum likelihood from quantized, censored, rounded and ordinal data.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OPTIONAL_VALUES = ("--ordinal", "--log")
_KEYWORDS = re.compile(
    r"\b(columns|drop|ordinal|levels|weights|thresholds|rounded|sheet|decimal|fixed|duplicates)="
    r"(?:\['low', 'mid', 'high'\])?"
)


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Registers a command whose first parameter stands for a dataclass of options."""
    group, *own = inspect.signature(function).parameters.values()
    shared = inspect.signature(group.annotation).parameters

    @functools.wraps(function)
    def run(**options: Any) -> None:
        function(group.annotation(**{name: options.pop(name) for name in shared}), **options)

    first, *others = shared.values()
    parameters = [first, *own, *others]
    run.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportAttributeAccessIssue]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command()(run)


@_command
def fit(
    common: Common,
    family: Family = "gaussian",
    json: Json = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the fit, for qmix.load.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the fit to a PNG, PDF or SVG.")
    ] = None,
    stderr: Annotated[
        bool, typer.Option("--stderr", help="Compute standard errors even if that takes long.")
    ] = False,
) -> None:
    """Fit a family to a table, and print the estimates."""
    from qmix.cli import commands

    commands.fit(common, family, json, out, plot, stderr)


@_command
def compare(
    common: Common,
    families: Annotated[
        list[str] | None,
        typer.Option("--families", "--family", metavar="NAMES", help="By default all six."),
    ] = None,
    json: Json = False,
) -> None:
    """Fit several families, and rank them by BIC."""
    from qmix.cli import commands

    commands.compare(common, families, json)


@_command
def impute(
    common: Common,
    family: Family = "gaussian",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the CSV here instead of printing it.")
    ] = None,
) -> None:
    """Write the table as CSV, with each entry's conditional mean and standard deviation."""
    from qmix.cli import commands

    commands.impute(common, family, out)


@_command
def complete(options: Completing) -> None:
    """Fit a low-rank model to ratings, and predict or recommend."""
    from qmix.cli import completion

    completion.run(options)


def _with_implied_values(arguments: list[str]) -> list[str]:
    """Lets --ordinal and --log stand alone, for all columns. typer has no optional values."""
    completed = []
    for argument, following in zip(arguments, [*arguments[1:], "-"]):
        is_bare = argument in _OPTIONAL_VALUES and (
            following.startswith("-") or Path(following).is_file()
        )
        completed.append(f"{argument}={ALL}" if is_bare else argument)
    return completed


def _fail(message: str, code: int) -> None:
    message = (
        _KEYWORDS.sub(r"--\1 ", message)
        .replace("header=False", "--no-header")
        .replace("header=True", "--header")
    )
    print("qmix:", re.sub(r" ([.,])(?= |$)", r"\1", " ".join(message.split())), file=sys.stderr)
    sys.exit(code)


def run() -> None:
    """`main` in a process of its own. Scanning JAX's objects for garbage would cost it 0.3 s."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(encoding="utf-8")  # pyright: ignore[reportAttributeAccessIssue]
    main()


def main() -> None:
    try:
        arguments = _with_implied_values(sys.argv[1:]) or ["--help"]
        sys.exit(app(arguments, prog_name="qmix", standalone_mode=False))
    except (typer.Abort, KeyboardInterrupt):
        _fail("Interrupted.", 130)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (ValueError, OSError, ImportError) as error:
        _fail(str(error), 1)
