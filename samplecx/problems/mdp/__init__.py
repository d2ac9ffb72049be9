"""Finite MDPs under softmax policies."""
