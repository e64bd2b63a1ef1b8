"""A GGUF file's vocabulary, as the files that a Hugging Face folder would have."""
