"""The code behind scripts/gpu-report."""
