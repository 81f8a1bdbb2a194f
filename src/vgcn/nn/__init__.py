"""Graph layers and networks whose state dicts are compatible with their PyG equivalents."""

from vgcn.nn.batch import GraphBatch, collate
from vgcn.nn.layers.gat_conv import GATConv
from vgcn.nn.layers.gcn_conv import GCNConv
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.models.gcn4 import GCN4
from vgcn.nn.models.geo import Geo
from vgcn.nn.models.hgnn import HGNN
from vgcn.nn.models.sgcn import SGCN
from vgcn.nn.models.table2 import Table2
from vgcn.nn.models.wavemesh import WaveMesh

__all__ = [
    "GCN4",
    "HGNN",
    "SGCN",
    "GATConv",
    "GCNConv",
    "Geo",
    "GeoConv",
    "GraphBatch",
    "NormReLU",
    "Table2",
    "WaveMesh",
    "collate",
]
