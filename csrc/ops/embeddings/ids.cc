// Deduplicating, hashing and sharding integer ids.
#include "core/operator.h"
#include "kernels/movement/gather_scatter.h"
#include "ops/common/row_writer.h"

namespace opreg {
namespace {

struct Keyed {
  uint64_t key;
  int64_t position;
};

// A stable radix sort, lowest digit first, of keys up to `largest`. Returns whichever of the two
// buffers holds the result.
Keyed* sort_by_key(Keyed* items, Keyed* spare, int64_t count, uint64_t largest) {
  constexpr int kMostBits = 11;
  const int bits = count < 4096 ? 6 : kMostBits;
  const uint64_t mask = (1u << bits) - 1;
  for (int shift = 0; shift < 64 && largest >> shift != 0; shift += bits) {
    int64_t starts[(1 << kMostBits) + 1];
    std::fill_n(starts, mask + 2, 0);
    for (int64_t k = 0; k < count; ++k) ++starts[(items[k].key >> shift & mask) + 1];
    for (uint64_t digit = 0; digit < mask; ++digit) starts[digit + 1] += starts[digit];
    for (int64_t k = 0; k < count; ++k) spare[starts[items[k].key >> shift & mask]++] = items[k];
    std::swap(items, spare);
  }
  return items;
}

void plan_unique(PlanContext& c) {
  const TensorInfo& ids = c.input(0);
  OPREG_CHECK(ids.size() <= INT32_MAX, c.input_name(0), " has ", ids.size(),
              " elements, which is more than the int32 remapping can number");
  c.defer_output(0, ids.dtype);
  c.set_output(1, DType::Int32, ids.shape);
}

template <class T>
void run_unique(RunContext& c) {
  const T* ids = c.input<T>(0);
  const int64_t count = c.input(0).size();
  T least = std::numeric_limits<T>::max();
  for (int64_t k = 0; k < count; ++k) least = std::min(least, ids[k]);
  Scratch<Keyed> items(count), spare(count);
  uint64_t largest = 0;
  for (int64_t k = 0; k < count; ++k) {
    items[k] = {static_cast<uint64_t>(ids[k]) - static_cast<uint64_t>(least), k};
    largest |= items[k].key;
  }
  const Keyed* sorted = sort_by_key(items.data(), spare.data(), count, largest);

  Scratch<T> distinct(count);
  int32_t* remapping = c.output<int32_t>(1);
  int32_t found = 0;
  for (int64_t k = 0; k < count; ++k) {
    found += k == 0 || sorted[k].key != sorted[k - 1].key;
    distinct[found - 1] = static_cast<T>(sorted[k].key + static_cast<uint64_t>(least));
    if (remapping) remapping[sorted[k].position] = found - 1;
  }
  std::copy_n(distinct.data(), found, c.allocate_output(0, {found}).data<T>());
}

OPREG_OPERATOR(Unique)
    .doc("The distinct values of a tensor, in ascending order.")
    .input("indices", kIndices, "Ids, in any shape.")
    .output("unique_indices", "A vector that has each id once.")
    .optional_output("remapping", "The int32 position of each id in `unique_indices`.")
    .plan(plan_unique)
    .cpu(OPREG_EACH(run_unique, int32_t, int64_t))
    .zero_gradient();

int64_t floored_remainder(int64_t value, int64_t modulus) {
  const int64_t remainder = value % modulus;
  return remainder < 0 ? remainder + modulus : remainder;
}

struct Hash {
  int64_t seed, modulo;
};

Hash plan_hash(PlanContext& c) {
  c.set_output(0, c.input(0));
  return {c.int_arg("seed"), c.int_arg("modulo")};
}

// Trained tables depend on every detail: the bytes are signed and the sum wraps in the ids' type.
template <class T>
void run_hash(RunContext& c, const Hash& hash) {
  // Not in the plan, because Caffe2 infers the shape of an IndexHash that has no modulo.
  OPREG_CHECK(hash.modulo > 0 && hash.modulo <= std::numeric_limits<T>::max(),
              "argument 'modulo' must be positive and fit ", dtype_of<T>, ", got ", hash.modulo);
  const T* ids = c.input<T>(0);
  T* hashed = c.output<T>(0);
  parallel_for(c.input(0).size(), grain_for(32), [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      uint64_t sum = 0xdeadbeefu * static_cast<uint64_t>(hash.seed);
      for (size_t byte = 0; byte < sizeof(T); ++byte) {
        sum = sum * 65537 + static_cast<uint64_t>(static_cast<int8_t>(ids[k] >> 8 * byte));
      }
      hashed[k] = static_cast<T>(floored_remainder(static_cast<T>(sum), hash.modulo));
    }
  });
}

OPREG_OPERATOR(IndexHash)
    .doc("Hashes ids into [0, modulo), so that any id has a row in a table of fixed size.")
    .input("indices", kIndices, "Ids.")
    .output("hashed_indices", "Of the same type and shape.")
    .arg("seed", 0, "Chooses the hash function.")
    .arg("modulo", 0, "The number of buckets, which must be given.")
    .allow_in_place("indices", "hashed_indices")
    .plan(plan_hash)
    .cpu(OPREG_EACH(run_hash, int32_t, int64_t))
    .zero_gradient();

// For each shard, the positions of the keys that fall to it.
std::vector<Ints> shard_positions(Indices keys, int shards) {
  std::vector<Ints> positions(shards);
  for (int64_t k = 0; k < keys.size; ++k)
    positions[floored_remainder(keys[k], shards)].push_back(k);
  return positions;
}

Indices view(const Ints& values) { return {values.data(), static_cast<int64_t>(values.size())}; }

struct Dealing {
  int keys;  // Their position among the inputs, which is 1 if lengths come first.
  bool pack_keys;
};

template <int Keys>
Dealing plan_partition(PlanContext& c) {
  const Shape& keys = c.input(Keys).shape;
  const int inputs = c.num_inputs();
  OPREG_CHECK(c.num_outputs() % inputs == 0, "each shard needs an output for each of the ", inputs,
              " inputs, got ", c.num_outputs(), " outputs");
  if (Keys > 0) c.expect_rank(0, 1);
  for (int i = Keys + 1; i < inputs; ++i) {
    const Shape& shape = c.input(i).shape;
    OPREG_CHECK(shape.rank() >= keys.rank() && shape.slice(0, keys.rank()) == keys, "the shape of ",
                c.input_name(i), " must begin with that of the keys, ", keys, ", got ", shape);
  }
  for (int j = 0; j < c.num_outputs(); ++j) c.defer_output(j, c.input(j % inputs).dtype);
  return {Keys, c.bool_arg("pack_first_input")};
}

// How many of the ascending `positions` fall in each segment.
Ints count_by_segment(Indices positions, Indices lengths) {
  Ints counts(lengths.size);
  for (int64_t s = 0, k = 0, end = 0; s < lengths.size; ++s) {
    for (end += lengths[s]; k < positions.size && positions[k] < end; ++k) ++counts[s];
  }
  return counts;
}

void run_partition(RunContext& c, const Dealing& plan) {
  const int inputs = c.num_inputs(), shards = c.num_outputs() / inputs;
  const Indices keys = c.indices(plan.keys);
  const Indices lengths = plan.keys > 0 ? c.checked_lengths(0, keys.size) : Indices{};
  const std::vector<Ints> positions = shard_positions(keys, shards);
  for (int j = 0; j < c.num_outputs(); ++j) {
    const Tensor& from = c.input(j % inputs);
    const Indices picks = view(positions[j / inputs]);
    if (j % inputs < plan.keys) {
      output_integers(c, j, count_by_segment(picks, lengths));
      continue;
    }
    const Shape row = from.shape().from(c.input(plan.keys).rank());
    Tensor& to = c.allocate_output(j, row.inserted(0, picks.size));
    gather_rows(to.dtype(), to.raw(), from.raw(), picks, {1, keys.size, row.size(), picks.size});
    if (!plan.pack_keys || j % inputs != plan.keys) continue;
    visit_dtype<int32_t, int64_t>(to.dtype(), [&](auto tag) {
      auto* key = to.data<typename decltype(tag)::type>();
      for (int64_t k = 0; k < picks.size; ++k) key[k] = key[k] / shards - (key[k] % shards < 0);
    });
  }
}

void deals_keys(Schema& schema) {
  schema.input("keys", kIndices, "Ids, in any shape.")
      .variadic_input("values", kTensors, "Tensors with a row for each key.", 0)
      .variadic_output("partitions", "Shard 0's part of each input, then shard 1's, and so on.")
      .arg("pack_first_input", 0, "Whether keys are divided by the number of shards.")
      .cpu(run_partition);
}

OPREG_OPERATOR(Partition)
    .doc("Deals keys, and the rows that go with them, to shards by `key mod shards`.")
    .with(deals_keys)
    .plan(plan_partition<0>);

OPREG_OPERATOR(LengthsPartition)
    .doc("Partition for keys in segments. Each shard also gets the lengths of its share of them.")
    .input("lengths", kIndices, "How many consecutive keys each segment has.")
    .with(deals_keys)
    .plan(plan_partition<1>);

void plan_gather_by_key(PlanContext& c) {
  const TensorInfo& first = c.expect_min_rank(1, 1);
  for (int i = 2; i < c.num_inputs(); ++i) {
    c.expect_shape(i, first.shape.with(0, c.expect_min_rank(i, 1).shape[0]));
  }
  c.set_output(0, first.dtype, c.input(0).shape + first.shape.from(1));
}

void run_gather_by_key(RunContext& c) {
  const int shards = c.num_inputs() - 1;
  const Indices keys = c.indices(0);
  const std::vector<Ints> positions = shard_positions(keys, shards);
  for (int shard = 0; shard < shards; ++shard) {
    const int64_t rows = c.input(1 + shard).shape()[0], wanted = view(positions[shard]).size;
    OPREG_CHECK(rows == wanted, c.input_name(1 + shard), " must have a row for each of the ",
                wanted, " keys of its shard, got ", rows);
  }
  for (int shard = 0; shard < shards; ++shard) {
    const Tensor& from = c.input(1 + shard);
    const Indices picks = view(positions[shard]);
    scatter_rows(from.dtype(), ScatterMode::Assign, c.output(0).raw(), from.raw(), picks,
                 {1, keys.size, from.shape().product_from(1), picks.size});
  }
}

OPREG_OPERATOR(GatherByKey)
    .doc("Undoes Partition: merges the shards' rows back into the order of the keys.")
    .input("keys", kIndices, "The keys that were partitioned.")
    .same_type_inputs("sharded_values", kTensors, "The rows of each shard.")
    .output("values", "A row for each key.")
    .plan(plan_gather_by_key)
    .cpu(run_gather_by_key);

}  // namespace
}  // namespace opreg
