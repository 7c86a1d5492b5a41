"""Tables that are split by row over the ranks of torch.distributed."""
