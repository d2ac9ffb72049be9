"""The Matplotlib figures of each result type."""
