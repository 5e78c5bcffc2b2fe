"""What `chunk` is made of: pieces that are recomputed in backward, and their joined outputs."""
