"""Export of graphs and polygons as GeoJSON and GraphML."""

import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from vgcn.io.georeference import Place


def write_geojson(graph: Any, path: Path) -> None:
    """Write one polygon per region of a `Graph`, with its centroid, features and neighbours.

    Use map coordinates if the image is georeferenced, and full-resolution pixels otherwise.
    """
    neighbours: list[list[int]] = [[] for _ in range(graph.num_nodes)]
    for source, target in graph.edge_index.T.tolist():
        neighbours[source].append(target)
    full_shape = graph.info.full_shape if graph.info else graph.shape
    georeference = graph.info.place if graph.info else None
    centroids = georeference.to_map(graph.full_pos) if georeference else graph.full_pos
    names = graph.feature_names
    properties = (
        {"region": i, "pos": pos, "x": x, "neighbours": neighbours[i]}
        | dict(zip(names, x, strict=True))
        for i, (pos, x) in enumerate(zip(centroids.tolist(), graph.x.tolist(), strict=True))
    )
    diagram = graph.voronoi.scale_to_shape(np.divide(full_shape, graph.shape), full_shape)
    polygons = to_map_coordinates(diagram.polygons(), georeference)
    write_feature_collection(path, [(polygons, properties)], georeference)


def to_map_coordinates[Geometry](
    polygons: list[Geometry], georeference: Place | None
) -> list[Geometry]:
    """Transform ``polygons`` from full-resolution pixels, if there is a ``georeference``."""
    import shapely

    return shapely.transform(polygons, georeference.to_map).tolist() if georeference else polygons


def write_feature_collection(
    path: Path,
    chunks: Iterable[tuple[Iterable[object], Iterable[dict[str, Any]]]],
    georeference: Place | None,
) -> None:
    """Write ``chunks`` of Shapely polygons and their properties as a GeoJSON feature collection."""
    import shapely

    crs_name = georeference and georeference.crs_name
    crs_json = json.dumps({"type": "name", "properties": {"name": crs_name}})
    # EPSG:4326 is the GeoJSON default, and needs no crs member.
    crs = f'"crs": {crs_json}, ' if crs_name and not crs_name.endswith("::4326") else ""
    # RFC 7946 requires anticlockwise exterior rings.
    features = chain.from_iterable(
        zip(shapely.orient_polygons(polygons), properties, strict=True)
        for polygons, properties in chunks
    )
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"type": "FeatureCollection", {crs}"features": [')
        for i, (polygon, attributes) in enumerate(features):
            file.write(",\n" if i else "\n")
            file.write(
                f'{{"type": "Feature", "geometry": {shapely.to_geojson(polygon)}, '
                f'"properties": {json.dumps(attributes)}}}'
            )
        file.write("\n]}\n")


def write_graphml(graph: Any, path: Path) -> None:
    """Write a `Graph`. GraphML has no lists, so nodes get x and y in pixels, and f0, f1, etc."""
    import networkx

    networkx_graph = graph.to_networkx()
    for _, attributes in networkx_graph.nodes(data=True):
        features = attributes.pop("x")
        attributes["x"], attributes["y"] = attributes.pop("pos")
        attributes.update((f"f{i}", value) for i, value in enumerate(features))
    networkx.write_graphml(networkx_graph, path)
