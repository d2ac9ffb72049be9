"""Parsing, interval evaluation and typesetting of formulas."""
