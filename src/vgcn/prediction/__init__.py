"""A trained model, and what it gives: classes, explanations, maps and video."""
