"""Pretrained networks: download, conversion to ONNX, and inference over images."""

import os

# ONNX Runtime starts its telemetry at import unless this is already set (see its Privacy.md).
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
