"""The parts of `megamoe.route`."""
