"""Chat templates: running them safely, and seeing that they drop nothing."""
