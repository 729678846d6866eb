"""Labelled pairs, and scoring detectors on them."""
