// What the Lengths and Segment families share. An operator of theirs reduces entries, which are
// the rows of DATA or those that INDICES picks, in groups given by LENGTHS or by SEGMENT_IDS.
#pragma once

#include "core/operator.h"
#include "kernels/embeddings/lookup.h"

namespace opreg::segments {

enum class Grouping { Lengths, SortedIds, UnsortedIds };
enum class Reducer { Sum, Mean, WeightedSum, PositionalWeightedSum, Max };
enum class Entries { AllRows, PickedRows };

// What sets an operator apart from its siblings. Its schema holds this as `data`.
struct Form {
  constexpr Form(Entries entries, Grouping by, Reducer reducer, int code_bits = 0)
      : grouping(by),
        sparse(entries == Entries::PickedRows),
        positional(reducer == Reducer::PositionalWeightedSum),
        weighted(positional || reducer == Reducer::WeightedSum),
        mean(reducer == Reducer::Mean),
        max(reducer == Reducer::Max),
        bits(code_bits) {}

  Grouping grouping;
  bool sparse, positional, weighted, mean, max;
  int bits;  // Of a quantized table's codes, or 0.

  bool by_lengths() const { return grouping == Grouping::Lengths; }
};

// The form of an operator in use, and the positions of its inputs; -1 for those that it lacks.
struct Layout : Form {
  explicit Layout(const OperatorContext& c);

  int data, weights, indices, groups, dy;
};

// Declares LENGTHS or SEGMENT_IDS.
void add_groups_input(Schema& schema, const Form& form);

// Short names for the tables of declarations.
inline constexpr Entries kAll = Entries::AllRows, kPicked = Entries::PickedRows;
inline constexpr Grouping kLengths = Grouping::Lengths, kSorted = Grouping::SortedIds,
                          kUnsorted = Grouping::UnsortedIds;
inline constexpr Reducer kSum = Reducer::Sum, kMean = Reducer::Mean,
                         kWeighted = Reducer::WeightedSum;

// Sums of float64 are float64, and all others float32.
inline DType accumulator_type(DType dtype) {
  return dtype == DType::Float64 ? dtype : DType::Float32;
}

// The number of elements in a quantized row, which is the last dimension of input `i`.
int64_t quantized_width(const OperatorContext& c, int i, const Shape& shape, int bits);

// The bytes of a quantized row's scale and bias.
inline int64_t quantized_tail(int bits) {
  return Rows{nullptr, row_format(DType::UInt8, bits)}.storage().tail;
}

// The rows along the first dimension or, if quantized, those that make up the last.
Rows table_of(const Tensor& tensor, int bits = 0);

// `tensor` itself if it has that type, and otherwise a converted copy.
Tensor as_type(const Tensor& tensor, DType dtype);

// Calls `compute(T*)`, untyped, on elements of type `dtype`, and leaves them in `out`.
template <class Compute>
void compute_as(DType dtype, Tensor& out, const Compute& compute) {
  if (out.dtype() == dtype) return compute(out.raw());
  Tensor wide(dtype, out.shape());
  compute(wide.raw());
  convert_elements(out.dtype(), out.raw(), dtype, wide.raw(), out.size());
}

// Input `i` as lengths, none of them negative, and their sum.
int64_t total_length(const RunContext& c, int i);

// One more than the largest value of input `i`, none of which may be negative.
int64_t id_limit(const RunContext& c, int i);

void check_sorted(const RunContext& c, int i);

// Writes 0 and then the running totals: `lengths.size + 1` values.
void accumulate_lengths(int64_t* offsets, Indices lengths);

}  // namespace opreg::segments
