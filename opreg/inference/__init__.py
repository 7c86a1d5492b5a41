"""Serving a model: the passes that rewrite its net, and the Predictor."""
