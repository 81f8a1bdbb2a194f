from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vgcn.cli import common
from vgcn.cli.startup import NETWORK_PREDICTION_MODULE, initialize_command


@common.with_settings(*common.READ_SETTINGS, "device")
def explain(
    run: common.Run,
    image: Annotated[Path, Argument(help="An image file.")],
    output: Annotated[
        Path,
        Option(
            "--output", "-o", help="A .png, .svg, .jpg or .pdf overlay, or a .csv of the values."
        ),
    ],
    label: Annotated[
        str | None, Option("--class", help="The class to explain, if not the predicted one.")
    ] = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Show how much each region of an image contributed to its class."""
    initialize_command(NETWORK_PREDICTION_MODULE, "explanation", "outlines")
    from vgcn.prediction.explanation import EXPLANATION_SUFFIXES
    from vgcn.prediction.region_predictor import RegionPredictor
    from vgcn.storage.files import validate_suffix
    from vgcn.storage.outputs import check_outputs

    validate_suffix(output, EXPLANATION_SUFFIXES)
    check_outputs([output], [image, run, options.get("mask")], overwrite=overwrite)
    if isinstance(model := common.open_model(run, options), RegionPredictor):
        raise ValueError(
            f"{run} is a segmentation model, which has no explanations. Use vgcn predict --map."
        )
    explanation = model.explain(image, label, **options)
    explanation.save(output)
    result = {
        "path": str(image),
        "label": explanation.label,
        "confidence": explanation.probability,
        "output": str(output),
        "contributions": explanation.contributions.tolist(),
        "pos": explanation.graph.full_pos.tolist(),
        "unfamiliar": explanation.unfamiliar,
    }
    warning = ", but the image is unfamiliar" if explanation.unfamiliar else ""
    text = f"{explanation.label} ({explanation.probability:.1%}){warning}. Wrote {output}."
    common.print_result(as_json, result, text)
