"""Many jobs at once: specs and matrices, their order, and their results."""
