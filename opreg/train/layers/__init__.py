"""The layers that `opreg.brew` offers. Each adds operators, and perhaps parameters, to a model."""
