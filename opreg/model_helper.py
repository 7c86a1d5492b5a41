"""Models and their parameters, under Caffe2's names."""

from opreg.train.model_helper import ExtractPredictorNet, ModelHelper
from opreg.train.parameters import ParameterInfo, ParameterTags

__all__ = ["ExtractPredictorNet", "ModelHelper", "ParameterInfo", "ParameterTags"]
