"""`megamoe bench`: spawns ranks, checks their results, and times them."""
