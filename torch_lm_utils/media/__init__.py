"""Pictures and audio, as rows of embeddings."""
