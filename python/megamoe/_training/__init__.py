"""The backward pass. docs/training.md describes it."""
