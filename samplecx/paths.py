"""The package directory, used to distinguish samplecx's source files from the user's."""

from pathlib import Path

PACKAGE_ROOT = Path(__file__).parent
