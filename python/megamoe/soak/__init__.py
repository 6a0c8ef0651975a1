"""`megamoe soak`: many calls under changing sizes, routing and delays, with every output checked."""
