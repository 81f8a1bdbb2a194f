import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vgcn.cli import common

SOURCE_NAMES = ("mnist", "fashion-mnist", "cifar10", "cifar100", "large")


@common.with_settings("device")
def reproduce(
    experiments: Annotated[
        list[str] | None,
        Argument(
            help="table3, table4, table5, folds, noise, speed, figures, methods, distances or "
            "edges. The default is all."
        ),
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The output directory.")] = Path(
        "vgcn-paper"
    ),
    quick: Annotated[
        bool, Option("--quick", help="A small run; without --data, on the built-in digits.")
    ] = False,
    data: Annotated[
        list[str] | None,
        Option(
            help="The path of mnist, fashion-mnist or cifar10; only those given are used. For "
            "the figures, also cifar100, and large for one image. May be repeated.",
            metavar="NAME=PATH",
        ),
    ] = None,
    minutes: Annotated[
        float, Option(min=0, help="The approximate training time limit per cell of Table 3.")
    ] = 15,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Run the paper's experiments. Repeat the command to resume after an interruption."""
    from vgcn.paper.context import ExperimentContext
    from vgcn.paper.experiments import run_experiments
    from vgcn.paper.report import PAGE_FILE, RESULTS_FILE
    from vgcn.settings.checks import check_choice

    sources = {
        check_choice("The name in --data NAME=PATH", name, SOURCE_NAMES): path or name
        for name, _, path in (text.partition("=") for text in data or ())
    }

    def print_progress(text: str) -> None:
        if common.should_show_progress():
            print(text, file=sys.stderr)

    sections = run_experiments(
        ExperimentContext(
            output, sources, quick, minutes, options.get("device", "auto"), print_progress
        ),
        experiments or (),
        overwrite=overwrite,
    )
    output_paths = {"page": str(output / PAGE_FILE), "results": str(output / RESULTS_FILE)}
    tables = [section.to_markdown() for section in sections.values()]
    common.print_result(
        as_json,
        output_paths | {"experiments": list(sections)},
        "\n\n".join([*tables, f"Wrote {output_paths['page']} and {output_paths['results']}."]),
    )
