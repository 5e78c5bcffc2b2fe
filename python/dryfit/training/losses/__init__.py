"""What `backward` is made of: the weight of each piece, and adding its gradient exactly once."""
