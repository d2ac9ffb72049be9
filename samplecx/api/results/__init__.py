"""The result types that the public API functions return."""
