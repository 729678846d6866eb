"""Alignment over a grid: fields by tile and date, and a reader that applies them."""
