"""The catalog of claims, as TOML files."""
