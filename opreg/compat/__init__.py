"""Caffe2's module paths, pointed at opreg."""
