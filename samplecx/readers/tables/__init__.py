"""Readers of delimited text files and Excel workbooks."""
