"""Superpixel segmentation: from pixels to a label map."""
