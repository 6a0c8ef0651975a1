"""Adapters for other frameworks. `import megamoe` loads none of them."""
