"""How transformers' models attend. It needs no native module, so scripts/capture.py shares it."""
