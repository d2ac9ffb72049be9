"""Checksummed cache files, content digests and output directories."""
