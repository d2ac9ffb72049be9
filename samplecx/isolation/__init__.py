"""Copies of the user's objects, and records of the generators and files that their code uses."""
