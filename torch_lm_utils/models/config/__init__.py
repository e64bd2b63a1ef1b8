"""What a decoder computes, as data."""
