"""One rule for each operator that can be exported. Importing this fills the table."""

from opreg.onnx.exporter.translations import (  # noqa: F401
    elementwise,
    embeddings,
    fill,
    linear,
    loss,
    normalization,
    recurrent,
    reduction,
    shape,
    windows,
)
