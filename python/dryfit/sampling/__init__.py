"""`BatchSampler` and the cost that it takes. Nothing here imports torch."""
