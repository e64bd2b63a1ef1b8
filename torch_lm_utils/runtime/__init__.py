"""Models, sessions, text, sampling, and vision and audio data."""
