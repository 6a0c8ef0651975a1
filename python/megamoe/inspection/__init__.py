"""`megamoe inspect`."""
