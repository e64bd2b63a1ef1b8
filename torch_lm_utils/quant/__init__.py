"""Quantised matrices: their one layout, the quantiser, and the repacking of other programs' formats."""
