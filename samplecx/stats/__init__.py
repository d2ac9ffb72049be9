"""Statistics in NumPy and SciPy: intervals, moments, tail models and extrapolation."""
