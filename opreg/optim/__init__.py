"""What the builders and the PyTorch classes share: each rule, and the policy for its state."""
