"""Text to token ids and back, from a Hugging Face folder's files."""
