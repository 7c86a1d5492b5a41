"""Recurrent nets that are built from the net of one step, as Caffe2 builds them."""
