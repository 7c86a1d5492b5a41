"""References for the embeddings family."""
