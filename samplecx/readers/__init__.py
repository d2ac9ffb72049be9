"""Conversion of data files, Python files and other libraries' objects into problems."""
