"""The insides of `torch.compile` and Triton. Each patch is handed its module, so nothing here imports them."""
