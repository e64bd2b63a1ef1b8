"""A session's conversation, and the token ids of its prompts."""
