#include "ops/embeddings/segments.h"

namespace opreg::segments {

Layout::Layout(const OperatorContext& c) : Form(*static_cast<const Form*>(c.schema()->data.get())) {
  const auto position = [&](std::string_view port) {
    for (int i = 0; i < c.num_inputs(); ++i) {
      if (c.schema()->inputs[i].name == port) return i;
    }
    return -1;
  };
  data = position("DATA");
  weights = position("WEIGHTS");
  indices = position("INDICES");
  groups = position(by_lengths() ? "LENGTHS" : "SEGMENT_IDS");
  dy = position("dY");
}

void add_groups_input(Schema& schema, const Form& form) {
  if (form.by_lengths()) {
    schema.input("LENGTHS", kIndices, "How many consecutive entries each segment has.");
  } else if (form.grouping == Grouping::SortedIds) {
    schema.input("SEGMENT_IDS", kIndices, "Each entry's segment, in ascending order.");
  } else {
    schema.input("SEGMENT_IDS", kIndices, "Each entry's segment, in any order.");
  }
}

int64_t quantized_width(const OperatorContext& c, int i, const Shape& shape, int bits) {
  const int64_t tail = quantized_tail(bits);
  OPREG_CHECK(shape.back() >= tail, "a quantized row ends in ", tail,
              " bytes of scale and bias, but ", c.input_name(i), " has shape ", shape);
  return (shape.back() - tail) * (8 / bits);
}

Rows table_of(const Tensor& tensor, int bits) {
  const Shape& shape = tensor.shape();
  const int64_t width =
      bits == 0 ? shape.product_from(1) : (shape.back() - quantized_tail(bits)) * (8 / bits);
  return Rows::packed(tensor.raw(), row_format(tensor.dtype(), bits), width);
}

Tensor as_type(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor copy(dtype, tensor.shape());
  convert_elements(dtype, copy.raw(), tensor.dtype(), tensor.raw(), tensor.size());
  return copy;
}

int64_t total_length(const RunContext& c, int i) {
  const Indices lengths = c.indices(i);
  int64_t total = 0;
  for (int64_t k = 0; k < lengths.size; ++k) {
    OPREG_CHECK(lengths[k] >= 0, c.input_name(i), " has the negative length ", lengths[k],
                " at position ", k);
    OPREG_CHECK(!__builtin_add_overflow(total, lengths[k], &total), "the sum of the lengths in ",
                c.input_name(i), " overflows");
  }
  return total;
}

int64_t id_limit(const RunContext& c, int i) {
  const Indices ids = c.indices(i);
  int64_t largest = -1;
  for (int64_t k = 0; k < ids.size; ++k) {
    OPREG_CHECK(ids[k] >= 0, c.input_name(i), " has the negative value ", ids[k], " at position ",
                k);
    largest = std::max(largest, ids[k]);
  }
  return checked_add(largest, 1);
}

void check_sorted(const RunContext& c, int i) {
  const Indices ids = c.indices(i);
  for (int64_t k = 1; k < ids.size; ++k) {
    OPREG_CHECK(ids[k - 1] <= ids[k], c.input_name(i), " must be sorted, but ", ids[k],
                " at position ", k, " follows ", ids[k - 1]);
  }
}

void accumulate_lengths(int64_t* offsets, Indices lengths) {
  int64_t total = offsets[0] = 0;
  for (int64_t k = 0; k < lengths.size; ++k) offsets[k + 1] = total += lengths[k];
}

}  // namespace opreg::segments
