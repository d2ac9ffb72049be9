"""The quantities that a claim can bound, and the constants that its formula can reference."""

from samplecx.claims.quantities import errors, moments, variables  # noqa: F401  (these register the quantities)
