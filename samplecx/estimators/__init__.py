"""The estimators' settings and properties. Each problem family implements their samplers."""
