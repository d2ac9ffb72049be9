"""Compilation of NumPy functions and kernel emitters to machine code. No other package imports llvmlite."""
