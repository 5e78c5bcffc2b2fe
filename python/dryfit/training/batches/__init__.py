"""A batch as rows: what splits, what is padding, and whether the padding can go."""
