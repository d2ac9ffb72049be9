"""Simulators that are called from Python."""
