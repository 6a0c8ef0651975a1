"""The parts of MegaMoE: its tensors, and how they are loaded, sharded and moved."""
