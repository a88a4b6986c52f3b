"""The code behind scripts/compare."""
