"""The implementations of the public API functions and their result types."""
