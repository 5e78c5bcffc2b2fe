"""What the findings need beyond blocks and their sites: who holds tensors, and how much is padding."""
