"""Tables that gain a row for each new id."""

import os

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference
from opreg.io.files import FilePath
from opreg.optim import policy
from opreg.train.initializers import ExternalInitializer, Fill, Initializer
from opreg.train.layers.common import ZEROS, hidden, output
from opreg.train.model_helper import ModelHelper
from opreg.train.parameters import ParameterTags, fresh_rows_key


def growing_embedding(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_out: int,
    lengths: Blob | None = None,
    admit_after: int = 1,
    max_rows: int | None = None,
    weight_init: Fill = ("GaussianFill", {"std": policy.FIRST_DEVIATION}),
    seed: int = 0,
    folder: FilePath | None = None,
    is_test: bool = False,
) -> BlobReference:
    """Add a row for each of any ids, or with `lengths` the sum of each bag of them.

    An id gets its row the `admit_after`th time that it comes, and reads zeros until then. At
    `max_rows`, the longest-unused rows make room. With `is_test` nothing is added. The table is
    `OUT_w`, its index `OUT_index`, and first values are drawn from `OUT_sample` by `seed` and the
    id. With `folder`, the table is a mapped file there.
    """
    net, out = model.net, output(model, blob_out)

    def create(role: str, fill: Fill, shape: list[int] | None, tag: str | None) -> BlobReference:
        start = Initializer(fill[0], **fill[1]) if model.init_params else ExternalInitializer()
        return model.create_param(out + role, shape, start, tag)

    limits = {"admit_after": admit_after, "max_rows": max_rows}
    index = create("_index", ("GrowingIndexCreate", limits), None, ParameterTags.COMPUTED_PARAM)
    empty = ZEROS[0], {"shape": [1, dim_out]}
    mapped = "MappedZeros", {"folder": os.fspath(folder or ""), "extra_shape": [1, dim_out]}
    table = create("_w", mapped if folder else empty, None, None)
    if is_test:
        rows = net.GrowingIndexGet([index, blob_in], hidden(out, "rows"), is_test=1)
    else:
        if net.get_attributes(fresh_rows_key(table)):
            raise Error(f"'{table}' is looked up already: give all of a step's ids at once")
        seeded = weight_init[0], {"random_seed": seed, **weight_init[1]}
        shape = policy.sample_shape(dim_out)
        sample = create("_sample", seeded, shape, ParameterTags.COMPUTED_PARAM)
        found = [hidden(out, "rows"), hidden(out, "fresh")]
        rows, fresh = net.GrowingIndexGet([index, blob_in], found)
        net.GrowRows([table, fresh, sample], table, seed=seed)
        net.add_attribute(fresh_rows_key(table), fresh)
    if lengths is None:
        return net.Gather([table, rows], out)
    return net.SparseLengthsSum([table, rows, lengths], out)
