// Matrices that are stored as tensor trains: chains of small cores (Oseledets 2011).
#include "kernels/gemm/gemm.h"
#include "kernels/movement/gather_scatter.h"
#include "kernels/movement/strided_copy.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

struct Train {
  struct Core {
    int64_t rows, columns, outputs;
  };
  std::vector<Core> cores;  // As they are stored and applied: the last first.
};

Train plan_layer(PlanContext& c) {
  const Ints &ins = c.ints_arg("inp_sizes"), &outs = c.ints_arg("out_sizes");
  const Ints& ranks = c.ints_arg("tt_ranks");
  OPREG_CHECK(outs.size() == ins.size() && ranks.size() == ins.size() + 1 && ranks.front() == 1 &&
                  ranks.back() == 1,
              "there must be as many out_sizes as inp_sizes, and tt_ranks must have one more, "
              "starting and ending with 1; got ",
              outs, ", ", ins, " and ", ranks);
  Train train;
  int64_t inputs = 1, outputs = 1, stored = 0;
  for (size_t i = ins.size(); i-- > 0;) {
    OPREG_CHECK(std::min({ins[i], outs[i], ranks[i]}) > 0, "sizes and ranks must be positive");
    const Train::Core core{checked_mul(ins[i], ranks[i + 1]), checked_mul(ranks[i], outs[i]),
                           outs[i]};
    train.cores.push_back(core);
    stored = checked_add(stored, checked_mul(core.rows, core.columns));
    inputs = checked_mul(inputs, ins[i]);
    outputs = checked_mul(outputs, outs[i]);
  }
  const Shape& x = c.expect_min_rank(0, 2).shape;
  c.expect_size(0, checked_mul(x[0], inputs));
  c.expect_size(1, outputs);
  c.expect_size(2, stored);
  c.set_output(0, c.input(0).dtype, {x[0], outputs});
  return train;
}

// Each step contracts the last axes with a core, and moves the axis that it made to the front.
template <class T>
void run_layer(RunContext& c, const Train& train) {
  if (c.output(0).size() == 0) return;
  Tensor state = c.input(0);
  const T* weights = c.input<T>(2);
  for (const auto& [rows, columns, outputs] : train.cores) {
    const int64_t count = state.size() / rows;
    Tensor product(dtype_of<T>, {count, columns});
    gemm(Gemm<T>{count, columns, rows, row_major<T>(state.data<T>(), rows),
                 row_major(weights, columns), product.data<T>(), columns});
    weights += rows * columns;
    state = Tensor(dtype_of<T>, product.shape());
    transposition(dtype_of<T>, 1, product.size() / outputs, outputs)(state.raw(), product.raw());
  }
  const int64_t examples = c.output(0).shape()[0], width = c.output(0).shape()[1];
  T* y = c.output<T>(0);
  transposition(dtype_of<T>, 1, width, examples)(y, state.raw());
  const T* bias = c.input<T>(1);
  for (int64_t e = 0; e < examples; ++e) {
    for (int64_t i = 0; i < width; ++i) *y++ += bias[i];
  }
}

OPREG_OPERATOR(TT)
    .doc("FC with its weights as a tensor train (Novikov et al. 2015).")
    .input("X", kFloats, "[examples, the product of inp_sizes].")
    .input("b", like("X"), "A bias for each output.")
    .input("cores", like("X"),
           "Flattened, the last first. Core i is [inp_sizes[i], tt_ranks[i + 1], tt_ranks[i], "
           "out_sizes[i]].")
    .output("Y", "[examples, the product of out_sizes].")
    .required_arg("inp_sizes", ArgType::Ints, "The factors of the input's width.")
    .required_arg("out_sizes", ArgType::Ints, "The factors of the output's.")
    .required_arg("tt_ranks", ArgType::Ints, "The ranks between the cores, with 1 at each end.")
    .plan(plan_layer)
    .cpu(OPREG_EACH(run_layer, float, double))
    .not_differentiable();

constexpr int kCores = 3;

// Core i is [ids[i], ranks[i], widths[i], ranks[i + 1]]. A row of the table is the product of one
// slice of each, and the digits of its id say which.
struct Table {
  Ints ids, widths, ranks;

  // The product of the slices before core i is [height(i), ranks[i]].
  int64_t height(int i) const { return i == 0 ? 1 : height(i - 1) * widths[i - 1]; }
  int64_t columns(int i) const { return widths[i] * ranks[i + 1]; }
  int64_t slice(int i) const { return ranks[i] * columns(i); }
  Shape partial(int64_t entries, int i) const { return {entries, height(i + 1), ranks[i + 1]}; }
};

Table plan_table(const PlanContext& c, Table table) {
  OPREG_CHECK(table.ids.size() == kCores && table.widths.size() == kCores &&
                  table.ranks.size() == kCores + 1 && table.ranks[0] == 1 &&
                  table.ranks.back() == 1,
              "three cores need three factor_i, three factor_j, and four ranks with 1 at each end");
  for (int i = 0; i < kCores; ++i) {
    const Shape core{table.ids[i], table.ranks[i], table.widths[i], table.ranks[i + 1]};
    OPREG_CHECK(core.checked_size() > 0, "core ", i, " would be empty: ", core);
    c.expect_size(i, core.size());
  }
  Shape(table.ids).checked_size();
  Shape(table.widths).checked_size();
  return table;
}

// Each entry's slice of core i.
Tensor slices_of(const RunContext& c, const Table& table, int i, Indices digits) {
  Tensor slices(c.input(i).dtype(), {digits.size, table.slice(i)});
  gather_rows(slices.dtype(), slices.raw(), c.input(i).raw(), digits,
              {1, table.ids[i], table.slice(i), digits.size});
  return slices;
}

Table plan_lookup(PlanContext& c) {
  const Table table =
      plan_table(c, {c.ints_arg("factor_i"), c.ints_arg("factor_j"), c.ints_arg("ranks")});
  const int64_t width = table.height(kCores), entries = c.expect_rank(3, 1).size();
  OPREG_CHECK(!c.has_arg("emb_size") || c.int_arg("emb_size") == width,
              "argument 'emb_size' must be the product of 'factor_j', ", width);
  c.set_output(0, c.input(0).dtype, {c.expect_rank(4, 1).size(), width});
  for (const int i : {0, 1}) c.set_output(1 + i, c.input(0).dtype, table.partial(entries, i));
  c.set_output(3, DType::Int64, {entries, kCores});
  return table;
}

template <class T>
void run_lookup(RunContext& c, const Table& table) {
  const Indices ids = c.checked_indices(3, Shape(table.ids).size());
  const Indices lengths = c.checked_lengths(4, ids.size);
  Tensor rows(dtype_of<T>, table.partial(ids.size, kCores - 1));
  const Scratch<int64_t> digits(ids.size), offsets(lengths.size + 1);
  for (int64_t i = 0, base = 1; i < kCores; base *= table.ids[i++]) {
    for (int64_t k = 0; k < ids.size; ++k) {
      c.output<int64_t>(3)[k * kCores + i] = digits[k] = ids[k] / base % table.ids[i];
    }
    const Tensor slices = slices_of(c, table, i, {digits.data(), ids.size});
    const int64_t m = table.height(i), n = table.columns(i), k = table.ranks[i];
    T* product = i + 1 < kCores ? c.output<T>(1 + i) : rows.data<T>();
    if (i == 0) {
      copy_elements(dtype_of<T>, product, slices.raw(), slices.size());
      continue;
    }
    gemm(Gemm<T>{m, n, k, row_major<T>(c.output<T>(i), k), row_major(slices.data<T>(), n), product,
                 n},
         {ids.size, m * k, k * n, m * n});
  }
  if (c.output(0).size() == 0) return;
  segments::accumulate_lengths(offsets.data(), lengths);
  lookup::sum_bags(c.output(0).raw(), segments::table_of(rows), {lengths.size, offsets.data(), {}});
}

void cores(Schema& schema) {
  schema.input("core0", kFloats, "[factor_i[0], 1, factor_j[0], ranks[1]].")
      .input("core1", like("core0"), "[factor_i[1], ranks[1], factor_j[1], ranks[2]].")
      .input("core2", like("core0"), "[factor_i[2], ranks[2], factor_j[2], 1].");
}

constexpr char kLengthsDoc[] = "How many consecutive entries each segment has.";

OPREG_OPERATOR(TTSparseLengthsSum)
    .doc("SparseLengthsSum in a table that is a tensor train of three cores (Yin et al. 2021).")
    .with(cores)
    .input("indices", kIndices, "Each entry's id.")
    .input("lengths", kIndices, kLengthsDoc)
    .output("Y", "One row for each segment.")
    .output("first", "Each entry's slice of core0, for the gradient.")
    .output("second", "The product of its first two slices.")
    .output("digits", "Which slice of each core it took.")
    .required_arg("factor_i", ArgType::Ints, "The factors of the number of ids, fastest first.")
    .required_arg("factor_j", ArgType::Ints, "The factors of a row's width.")
    .required_arg("ranks", ArgType::Ints, "The ranks between the cores, with 1 at each end.")
    .optional_arg("emb_size", ArgType::Int, "A row's width.")
    .plan(plan_lookup)
    .cpu(OPREG_EACH(run_lookup, float, double))
    .gradient("TTSparseLengthsSumGradient",
              {"core0", "core1", "core2", "lengths", "first", "second", "digits", "dY"},
              {"dcore0", "dcore1", "dcore2"});

Table plan_gradient(PlanContext& c) {
  Table shapes{{}, {}, {1}};
  for (int i = 0; i < kCores; ++i) {
    const Shape& core = c.expect_rank(i, 4).shape;
    shapes.ids.push_back(core[0]);
    shapes.widths.push_back(core[2]);
    shapes.ranks.push_back(core[3]);
    c.set_output(i, c.input(i));
  }
  const Table table = plan_table(c, shapes);
  const int64_t entries = c.expect_rank(6, 2).shape[0];
  for (const int i : {0, 1}) c.expect_shape(4 + i, table.partial(entries, i));
  c.expect_shape(6, {entries, kCores});
  c.expect_shape(7, {c.expect_rank(3, 1).size(), table.height(kCores)});
  return table;
}

template <class T>
void run_gradient(RunContext& c, const Table& table) {
  const int64_t entries = c.input(6).shape()[0];
  const Indices lengths = c.checked_lengths(3, entries), given = c.indices(6);
  const Scratch<int64_t> digits(given.size), bags(entries);
  for (int64_t k = 0; k < given.size; ++k) {
    OPREG_CHECK(given[k] >= 0 && given[k] < table.ids[k % kCores], c.input_name(6), " has ",
                given[k], " at position ", k, ", which is not a slice of core ", k % kCores);
    digits[k % kCores * entries + k / kCores] = given[k];
  }
  for (int64_t s = 0, k = 0; s < lengths.size; k += lengths[s++]) {
    std::fill_n(bags.data() + k, lengths[s], s);
  }
  Tensor dproduct(dtype_of<T>, table.partial(entries, kCores - 1));
  gather_rows(dtype_of<T>, dproduct.raw(), c.input(7).raw(), {bags.data(), entries},
              {1, lengths.size, table.height(kCores), entries});
  for (int i = kCores - 1; i >= 0; --i) {
    const Indices picks{digits.data() + i * entries, entries};
    Tensor dslices = dproduct;
    if (i > 0) {
      const int64_t m = table.height(i), n = table.columns(i), k = table.ranks[i];
      const Tensor slices = slices_of(c, table, i, picks), after = dproduct;
      dslices = Tensor(dtype_of<T>, slices.shape());
      dproduct = Tensor(dtype_of<T>, table.partial(entries, i - 1));
      gemm(Gemm<T>{k, n, m, row_major(c.input<T>(3 + i), k).transposed(),
                   row_major(after.data<T>(), n), dslices.data<T>(), n},
           {entries, m * k, m * n, k * n});
      gemm(Gemm<T>{m, k, n, row_major(after.data<T>(), n),
                   row_major(slices.data<T>(), n).transposed(), dproduct.data<T>(), k},
           {entries, m * n, k * n, m * k});
    }
    clear_elements(dtype_of<T>, c.output(i).raw(), c.output(i).size());
    scatter_rows(dtype_of<T>, ScatterMode::Add, c.output(i).raw(), dslices.raw(), picks,
                 {1, table.ids[i], table.slice(i), entries});
  }
}

OPREG_OPERATOR(TTSparseLengthsSumGradient)
    .doc("The gradient of TTSparseLengthsSum.")
    .with(cores)
    .input("lengths", kIndices, kLengthsDoc)
    .input("first", like("core0"), "As the lookup gave it.")
    .input("second", like("core0"), "As the lookup gave it.")
    .input("digits", kIndices, "As the lookup gave them.")
    .input("dY", like("core0"), "The gradient of Y.")
    .output("dcore0", "Shaped like core0.")
    .output("dcore1", "Shaped like core1.")
    .output("dcore2", "Shaped like core2.")
    .ignore_args({"factor_i", "factor_j", "ranks", "emb_size"})
    .plan(plan_gradient)
    .cpu(OPREG_EACH(run_gradient, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
