"""From a checkpoint's files to a config and weights, and back."""
