"""Dynamical systems whose NumPy functions are traced and compiled."""
