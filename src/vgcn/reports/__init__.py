"""Evaluation metrics, and the HTML reports, figures and CSV files that present them."""
