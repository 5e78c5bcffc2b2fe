"""How much memory there is, how much a piece takes, and what to do when it runs out."""
