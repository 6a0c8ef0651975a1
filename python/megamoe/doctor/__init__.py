"""`megamoe doctor`: what a machine offers, and whether the layer works on it."""
