"""Takes a torch.nn.Module and its samples from the process that tunes."""
