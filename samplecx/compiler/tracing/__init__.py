"""Conversion of plain NumPy functions to graphs."""
