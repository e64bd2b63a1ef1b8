"""Reading what a model writes: reasoning, tool calls and stop strings."""
