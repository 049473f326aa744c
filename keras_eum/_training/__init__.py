"""Training on a utility: the loss, its gradients, and `EUMModel`."""
