from typing import Annotated

from typer import Option

from vgcn.cli import common
from vgcn.cli.startup import initialize_prediction
from vgcn.cli.summary import format_classification_result, format_segmentation_result


@common.with_settings(*common.READ_SETTINGS, "device", "precision", "n_jobs")
def evaluate(
    run: common.Run,
    data: common.Data,
    noise: Annotated[
        str | None, Option(help="Add noise first: gaussian:0.1 or salt-pepper:0.02.")
    ] = None,
    annotations: common.Annotations = None,
    task: common.Task = None,
    class_field: common.ClassField = None,
    class_map: common.ClassMapFile = None,
    background: common.Background = None,
    ignore: common.Ignore = None,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Evaluate a model on labelled or annotated images that it was not trained on."""
    initialize_prediction(run)
    from vgcn.graphs.graphset import load_graphs
    from vgcn.prediction.region_predictor import RegionPredictor
    from vgcn.runs.data import is_graph_set_path, load_data
    from vgcn.runs.evaluate import evaluate_classifier, evaluate_maps

    model = common.open_model(run, options)
    annotation_options = common.AnnotationOptions(
        annotations, class_field, class_map, background, ignore, task
    )
    if isinstance(model, RegionPredictor) or annotation_options.is_annotated(data):
        from vgcn.annotations.annotation import Legend

        if noise:
            raise ValueError("--noise requires image-level labels, not annotations. Remove it.")
        legend = model.trained_.legend or Legend(tuple(model.classes_.tolist()))
        has_graphs = isinstance(model, RegionPredictor) and is_graph_set_path(data)
        dataset = (
            load_graphs(data)
            if has_graphs
            else annotation_options.load_dataset(data, legend=legend)
        )
        result = evaluate_maps(model, dataset, **options)
        common.print_result(as_json, result, format_segmentation_result(result))
    else:
        result = evaluate_classifier(model, load_data(data), noise, **options)
        common.print_result(as_json, result, format_classification_result(result))
