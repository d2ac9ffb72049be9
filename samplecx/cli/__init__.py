"""The command-line interface, which parses options, calls the public functions and prints their results."""
