"""Interactive segmentation: a map that follows the strokes, and the browser app that shows it."""
