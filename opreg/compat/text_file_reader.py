"""Caffe2's class around CreateTextFileReader and TextFileReaderRead."""

import os

from opreg.compat.schema import Scalar, Struct, from_blob_list
from opreg.graph.blobs import BlobReference
from opreg.graph.net import Net
from opreg.graph.tensors import data_type_of
from opreg.io.files import FilePath

__all__ = ["TextFileReader"]


class TextFileReader:
    """Reads a tab-separated file that has a column for each Scalar of the schema."""

    def __init__(
        self,
        init_net: Net,
        filename: FilePath,
        schema: Struct,
        num_passes: int = 1,
        batch_size: int = 1,
    ) -> None:
        self._schema, self._batch_size = schema, batch_size
        types = list(map(data_type_of, schema.field_types()))
        self._reader = init_net.CreateTextFileReader(
            [], filename=os.fspath(filename), num_passes=num_passes, field_types=types
        )

    def schema(self) -> Struct:
        return self._schema

    def read(self, net: Net) -> tuple[BlobReference, list[BlobReference]]:
        """Add the reading of a batch. Return a blob that says if it is empty, and its columns."""
        count = len(self._schema.all_scalars())
        outputs = net.TextFileReaderRead(self._reader, count, batch_size=self._batch_size)
        columns = list(outputs) if count > 1 else [outputs]
        return net.IsEmpty(columns[0]), columns

    def read_record(self, net: Net) -> tuple[BlobReference, Scalar | Struct]:
        """The same, with the columns in a copy of the schema."""
        should_stop, columns = self.read(net)
        return should_stop, from_blob_list(self._schema, columns)
