"""One sequence: the log of its inputs, the cursor of its cache, and the steps that bring the two level."""
