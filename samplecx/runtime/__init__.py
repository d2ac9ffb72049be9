"""Samplers, and their execution in chunks on threads or clusters, with deadlines and checkpoints."""
