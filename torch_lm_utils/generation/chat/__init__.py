"""From a conversation to a prompt: its template's tokens, with pictures and media in their places."""
