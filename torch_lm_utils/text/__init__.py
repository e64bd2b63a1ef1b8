"""Text: the tokenizer, chat templates, streaming and stop strings. Nothing here knows of tensors."""
