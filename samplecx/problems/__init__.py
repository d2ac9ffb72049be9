"""The problem families, each in its own subpackage, and the built-in problems."""
