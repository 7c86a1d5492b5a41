"""Caffe2's modules for tests, on the checking kit."""
