"""Rendering of data frames and JSON values as tables, figures and HTML. No module here runs a simulation."""
