"""Exporting trained models, under Caffe2's names. `opreg.Predictor` runs them."""
