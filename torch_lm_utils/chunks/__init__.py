"""Ranges of layers with a fixed shape, as a device runs them."""
