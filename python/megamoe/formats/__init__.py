"""Token types and weight encodings: a class each, and a row in table.py. csrc/formats/ defines the packed bytes."""
