"""Turn images into Voronoi/Delaunay graphs and classify them with graph networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vgcn.annotations.annotation import Legend as Legend
    from vgcn.classifier import VGCNClassifier as VGCNClassifier
    from vgcn.datasets.duplicates import Copies as Copies
    from vgcn.datasets.load import load_dataset as load_dataset
    from vgcn.datasets.samples import Dataset as Dataset
    from vgcn.features.blocks import FeatureLayout as FeatureLayout
    from vgcn.geometry.voronoi import VoronoiDiagram as VoronoiDiagram
    from vgcn.graphs.build import images_to_graphs as images_to_graphs
    from vgcn.graphs.graph import Graph as Graph
    from vgcn.graphs.graphset import GraphSet as GraphSet
    from vgcn.graphs.graphset import load_graphs as load_graphs
    from vgcn.graphs.pyg import GraphDataset as GraphDataset
    from vgcn.graphs.shards import build_shards as build_shards
    from vgcn.graphs.single_image import image_to_graph as image_to_graph
    from vgcn.graphs.single_image import segment as segment
    from vgcn.graphs.tracker import RegionTracker as RegionTracker
    from vgcn.graphs.transform import ToVoronoiGraph as ToVoronoiGraph
    from vgcn.instances.instance_map import InstanceMap as InstanceMap
    from vgcn.interactive.results import ClassAreas as ClassAreas
    from vgcn.interactive.results import EditorStatus as EditorStatus
    from vgcn.interactive.results import Location as Location
    from vgcn.interactive.results import MapRaster as MapRaster
    from vgcn.interactive.segmenter import InteractiveSegmenter as InteractiveSegmenter
    from vgcn.io.georeference import Place as Place
    from vgcn.io.images import read_image as read_image
    from vgcn.io.source import ImageInfo as ImageInfo
    from vgcn.loading import load_model as load_model
    from vgcn.prediction.classmap import ClassMap as ClassMap
    from vgcn.prediction.explanation import Explanation as Explanation
    from vgcn.prediction.ood_detection import Assessment as Assessment
    from vgcn.prediction.stream import FramePrediction as FramePrediction
    from vgcn.prediction.trained_model import EpochLog as EpochLog
    from vgcn.segmenter import VGCNSegmenter as VGCNSegmenter
    from vgcn.settings.graphs import GraphSettings as GraphSettings
    from vgcn.settings.plan import Plan as Plan
    from vgcn.settings.training import Recipe as Recipe

__version__ = "0.3.0"

# Public names are imported lazily, so that building graphs does not import torch.
_MODULE_BY_NAME = {
    "Assessment": "prediction.ood_detection",
    "ClassAreas": "interactive.results",
    "ClassMap": "prediction.classmap",
    "Copies": "datasets.duplicates",
    "Dataset": "datasets.samples",
    "EditorStatus": "interactive.results",
    "EpochLog": "prediction.trained_model",
    "Explanation": "prediction.explanation",
    "FeatureLayout": "features.blocks",
    "FramePrediction": "prediction.stream",
    "Graph": "graphs.graph",
    "GraphDataset": "graphs.pyg",
    "GraphSet": "graphs.graphset",
    "GraphSettings": "settings.graphs",
    "ImageInfo": "io.source",
    "InstanceMap": "instances.instance_map",
    "InteractiveSegmenter": "interactive.segmenter",
    "Legend": "annotations.annotation",
    "Location": "interactive.results",
    "MapRaster": "interactive.results",
    "Place": "io.georeference",
    "Plan": "settings.plan",
    "Recipe": "settings.training",
    "RegionTracker": "graphs.tracker",
    "ToVoronoiGraph": "graphs.transform",
    "VGCNClassifier": "classifier",
    "VGCNSegmenter": "segmenter",
    "VoronoiDiagram": "geometry.voronoi",
    "build_shards": "graphs.shards",
    "image_to_graph": "graphs.single_image",
    "images_to_graphs": "graphs.build",
    "load_dataset": "datasets.load",
    "load_graphs": "graphs.graphset",
    "load_model": "loading",
    "read_image": "io.images",
    "segment": "graphs.single_image",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'vgcn' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"vgcn.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
