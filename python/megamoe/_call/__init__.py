"""The parts of one call of the layer, which the fused and unfused paths share."""
