"""Many pooled tables as one module, under TorchRec's names."""

import enum
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from opreg.io.files import FilePath
from opreg.torch import _memory
from opreg.torch._growing import GrowingEmbeddingBag
from opreg.torch._quantized import QuantizedEmbeddingBag, QuantizedGrowingEmbeddingBag
from opreg.torch._tables import EmbeddingBag, hold, look_up

# Not their subclasses, which may have a `forward` of their own.
_JOINED = {EmbeddingBag, GrowingEmbeddingBag, QuantizedEmbeddingBag, QuantizedGrowingEmbeddingBag}


class PoolingType(enum.Enum):
    """How a table of a collection pools its bags."""

    SUM = "SUM"
    MEAN = "MEAN"


@dataclass
class EmbeddingBagConfig:
    """One table. Without `feature_names`, it serves the feature of its own name.

    `pooling` is "sum", "mean", or a PoolingType of opreg's or of TorchRec's. Without
    `num_embeddings` the table grows, and takes the keywords of `GrowingEmbedding`.
    """

    num_embeddings: int | None = None
    embedding_dim: int = 0
    name: str = ""
    feature_names: Sequence[str] = field(default_factory=list)
    pooling: Any = PoolingType.SUM
    _: KW_ONLY
    admit_after: int = 1
    max_rows: int | None = None
    init: Callable[[Any], Any] | None = None
    seed: int = 0


_GROWTH = "admit_after", "max_rows", "init", "seed"


def _table_for(config: Any, device: Any, storage: Any, folder: FilePath | None) -> Any:
    mode = str(getattr(config.pooling, "name", config.pooling)).lower()
    if mode not in ("sum", "mean"):
        raise ValueError(f"'{config.name}' must pool by sum or mean, got {config.pooling}")
    if config.embedding_dim < 1:
        raise ValueError(f"'{config.name}' needs an embedding_dim of at least 1")
    plain = EmbeddingBagConfig()  # TorchRec's configs lack these fields.
    growth = {key: getattr(config, key, getattr(plain, key)) for key in _GROWTH}
    if config.num_embeddings is None:
        return GrowingEmbeddingBag(
            config.embedding_dim, mode, storage=storage, folder=folder, **growth
        )
    for key in (key for key in _GROWTH if growth[key] != getattr(plain, key)):
        raise ValueError(f"'{config.name}' has num_embeddings, and {key} is for a table that grows")
    shape, bound = (config.num_embeddings, config.embedding_dim), config.num_embeddings**-0.5
    if folder is None or str(device or "cpu") != "cpu":
        rows = torch.empty(shape, dtype=storage, device=device).uniform_(-bound, bound)
    else:
        rows = _memory.zeros(shape, storage or torch.get_default_dtype(), folder)
        for part in _memory.parts(rows, written=True):
            rows[part].uniform_(-bound, bound)
    return EmbeddingBag(*shape, mode=mode, _weight=rows, storage=storage, folder=folder)


@dataclass(eq=False)
class KeyedTensor:
    """The pooled rows of several features side by side. `result[feature]` has one's columns."""

    _keys: list[str]
    _widths: list[int]
    _values: Any
    _parts: dict[str, Any] | None = None

    def keys(self) -> list[str]:
        """Return the features, in the order of their columns."""
        return self._keys

    def length_per_key(self) -> list[int]:
        """Return each feature's number of columns."""
        return self._widths

    def values(self) -> Any:
        """Return all the columns, as one tensor with a row for each sample."""
        return self._values

    def to_dict(self) -> dict[str, Any]:
        """Return each feature's columns."""
        # One split has one gradient, where each slice would make a whole one of its own.
        if self._parts is None:
            self._parts = dict(zip(self._keys, self._values.split(self._widths, 1), strict=True))
        return self._parts

    def __getitem__(self, feature: str) -> Any:
        return self.to_dict()[feature]


# Export and DistributedDataParallel must find the tensor in a collection's result.
_pytree.register_pytree_node(
    KeyedTensor,
    lambda keyed: ([keyed._values], [keyed._keys, keyed._widths]),
    lambda values, layout: KeyedTensor(layout[0], layout[1], *values),
    serialized_type_name="opreg.torch.KeyedTensor",
)


def _by_feature(jagged: Any, weighted: bool) -> dict[str, tuple[Any, ...]]:
    """Split what is shaped like a KeyedJaggedTensor: each key's bags in turn, equally many."""
    keys, ids = list(jagged.keys()), jagged.values()
    lengths = jagged.lengths() if hasattr(jagged, "lengths") else jagged.offsets().diff()
    if getattr(jagged, "variable_stride_per_key", bool)() or lengths.numel() % max(len(keys), 1):
        raise ValueError(f"each of the {len(keys)} features must have the same number of bags")
    lengths = lengths.reshape(len(keys), lengths.numel() // max(len(keys), 1))
    counts = lengths.sum(1).tolist()
    if sum(counts) != len(ids):
        raise ValueError(f"the lengths add up to {sum(counts)}, but there are {len(ids)} ids")
    parts = [ids.split(counts), (lengths.cumsum(1) - lengths).unbind()]
    parts += [jagged.weights().split(counts)] if weighted else []
    return dict(zip(keys, zip(*parts, strict=True), strict=True))


class EmbeddingBagCollection(nn.Module):  # type: ignore[misc]
    """Pooled lookups in all of `tables`, in one parallel call.

    It takes a dict from feature to `(ids, offsets)`, with weights as a third if `is_weighted`, or
    anything shaped like a KeyedJaggedTensor. A feature that several tables serve has the key
    `FEATURE@TABLE` in the result. Rows start uniform within `num_embeddings ** -0.5` of zero.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: Any = None,
        *,
        storage: Any = None,
        folder: FilePath | None = None,
    ) -> None:
        super().__init__()
        self._configs, self._is_weighted = list(tables), is_weighted
        if not self._configs:
            raise ValueError("a collection needs at least one table")
        self.embedding_bags = nn.ModuleDict()
        self._features: list[tuple[str, str]] = []  # Each with the name of its table.
        for config in self._configs:
            if not config.name or "." in config.name or config.name in self.embedding_bags:
                raise ValueError(f"each table needs a name of its own, and no dot: '{config.name}'")
            if isinstance(config.feature_names, str):
                raise TypeError(f"the feature_names of '{config.name}' must be a list")
            # Assigning would refuse the names of the dict's own methods, such as "items".
            self.embedding_bags._modules[config.name] = _table_for(config, device, storage, folder)
            self._features += [
                (each, config.name) for each in config.feature_names or [config.name]
            ]
        uses = Counter(feature for feature, _ in self._features)
        self._keys = [f"{f}@{table}" if uses[f] > 1 else f for f, table in self._features]
        self._widths = [self.embedding_bags[table].embedding_dim for _, table in self._features]

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def forward(self, features: Any) -> KeyedTensor:
        if not isinstance(features, Mapping):
            features = _by_feature(features, self._is_weighted)
        calls: list[Any] = []
        for feature, table in self._features:
            if feature not in features:
                raise KeyError(f"the batch has no feature '{feature}', only {list(features)}")
            given = features[feature]
            if not isinstance(given, (tuple, list)) or len(given) != 2 + self._is_weighted:
                wanted = "ids, offsets" + ", weights" * self._is_weighted
                raise ValueError(f"feature '{feature}' must be ({wanted})")
            calls.append((self.embedding_bags[table], *given, None)[:4])
        values = self._in_one_call(calls)
        if values is None:
            values = torch.cat([table(*arguments) for table, *arguments in calls], 1)
        return KeyedTensor(self._keys, self._widths, values)

    def _in_one_call(self, calls: list[tuple[Any, ...]]) -> Any:
        """Return the pooled rows, or None if a table needs more than the pooled kernel."""
        requests, batch = [], None
        columns = itertools.accumulate(self._widths, initial=0)
        for key, (table, ids, offsets, weights), column in zip(
            self._keys, calls, columns, strict=False
        ):
            if type(table) not in _JOINED or table._is_plain(ids):
                return None
            bags, request = table._request(ids, offsets, weights, column)
            if not (table._gives_float32() and table._is_one_call(request)):
                return None
            if batch not in (None, bags):
                raise ValueError(f"'{key}' has {bags} bags, but '{self._keys[0]}' has {batch}")
            batch = bags
            requests.append((table, request))
        lookups, leases = [], []
        for table, request in requests:
            slots, lease = table._translate(request.ids)
            request = request if slots is request.ids else request._replace(ids=slots)
            lookups.append((table._prepare(slots), request))
            leases.append(lease)
        try:
            return functools.reduce(hold, leases, look_up(lookups, (batch, sum(self._widths))))
        except IndexError as error:
            for key, (table, ids, _, _) in zip(self._keys, calls, strict=True):
                if not table._blank_row and ((ids < 0) | (ids >= table.num_embeddings)).any():
                    raise IndexError(f"feature '{key}': {error}") from None
            raise
