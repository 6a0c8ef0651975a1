"""How ranks reach each other, where PyTorch's symmetric memory does not serve. docs/scaling.md compares them."""
