"""What users hold, `Model` and `Session`, and how a model is loaded and saved."""
