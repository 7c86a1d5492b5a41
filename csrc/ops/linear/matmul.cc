// Products of matrices, and of stacks of them.
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/gemm/gemm.h"

namespace opreg {
namespace {

// A stack of row-major matrices, which enters a product as it is or transposed.
struct Operand {
  Shape batch;
  int64_t stored_rows, stored_columns;
  bool transposed;

  int64_t rows() const { return transposed ? stored_columns : stored_rows; }
  int64_t columns() const { return transposed ? stored_rows : stored_columns; }
  int64_t matrix_size() const { return stored_rows * stored_columns; }
  Operand flipped() const { return {batch, stored_rows, stored_columns, !transposed}; }

  template <class T>
  MatrixView<T> view(const T* data) const {
    return row_major(data, stored_columns).transposed(transposed);
  }

  // Where the matrix starts that position `index` of the broadcast batch `all` uses.
  int64_t offset(const Shape& all, int64_t index) const {
    int64_t at = 0, stride = matrix_size();
    for (int back = 1; back <= batch.rank(); ++back) {
      const int64_t extent = all[all.rank() - back], own = batch[batch.rank() - back];
      if (own != 1) at += index % extent * stride;
      index /= extent;
      stride *= own;
    }
    return at;
  }
};

struct Product {
  Operand a, b, y;
};

Product product_of(const PlanContext& c, const Operand& a, const Operand& b) {
  OPREG_CHECK(a.columns() == b.rows(), "inner sizes differ: ", c.input_name(0), " gives a ",
              a.rows(), " x ", a.columns(), " matrix and ", c.input_name(1), " a ", b.rows(), " x ",
              b.columns(), " matrix, after any transposes");
  const Operand y{broadcast_shapes(a.batch, b.batch), a.rows(), b.columns(), false};
  Shape{y.batch.checked_size(), y.rows(), y.columns()}.checked_size();
  return {a, b, y};
}

// Y = A B over the broadcast batch `all`. Where Y's own batch is smaller, products are summed.
template <class T>
void multiply(const Shape& all, const Operand& a, const T* a_data, const Operand& b,
              const T* b_data, const Operand& y, T* y_data) {
  if (y.batch.size() * y.matrix_size() == 0) return;
  if (y.transposed)
    return multiply(all, b.flipped(), b_data, a.flipped(), a_data, y.flipped(), y_data);
  const int64_t count = all.size(), a_count = a.batch.size(), b_count = b.batch.size();
  Gemm<T> first{a.rows(),       b.columns(), a.columns(),     a.view(a_data),
                b.view(b_data), y_data,      y.stored_columns};
  const auto member = [&](int64_t i) {
    Gemm<T> p = first;
    p.a.data += a.offset(all, i);
    p.b.data += b.offset(all, i);
    p.c += y.offset(all, i);
    return p;
  };

  if (count == 0 || first.k == 0) {
    std::fill_n(y_data, y.batch.size() * y.matrix_size(), T{0});
  } else if (y.batch.size() == 1 && a_count == count && b_count == count && a.transposed &&
             !b.transposed) {
    first.k *= count;  // Both stacks are one tall matrix, and the sum over them is a longer k.
    gemm(first);
  } else if (y.batch.size() != count) {
    std::fill_n(y_data, y.batch.size() * y.matrix_size(), T{0});
    first.beta = 1;
    for (int64_t i = 0; i < count; ++i) gemm(member(i));
  } else if (b_count == 1 && !a.transposed) {
    first.m *= count;
    gemm(first);
  } else if ((a_count == 1 || a_count == count) && (b_count == 1 || b_count == count)) {
    gemm(first, {count, a_count == 1 ? 0 : a.matrix_size(), b_count == 1 ? 0 : b.matrix_size(),
                 y.matrix_size()});
  } else {
    parallel_for(count, grain_for(y.matrix_size()), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) gemm(member(i));
    });
  }
}

// Wraps around on overflow, as NumPy does.
void run_integers(RunContext& c, const Product& p) {
  if (c.output(0).size() == 0) return;
  const int64_t m = p.y.rows(), n = p.y.columns(), k = p.a.columns();
  parallel_for(p.y.batch.size() * m, grain_for(n * k), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const auto a = p.a.view(c.input<int64_t>(0) + p.a.offset(p.y.batch, row / m));
      const auto b = p.b.view(c.input<int64_t>(1) + p.b.offset(p.y.batch, row / m));
      for (int64_t j = 0; j < n; ++j) {
        uint64_t sum = 0;
        for (int64_t i = 0; i < k; ++i) {
          sum += static_cast<uint64_t>(*a.from(row % m, i).data) * *b.from(i, j).data;
        }
        c.output<int64_t>(0)[row * n + j] = static_cast<int64_t>(sum);
      }
    }
  });
}

template <class T>
void run_product(RunContext& c, const Product& p) {
  if constexpr (std::is_integral_v<T>) {
    run_integers(c, p);
  } else {
    multiply(p.y.batch, p.a, c.input<T>(0), p.b, c.input<T>(1), p.y, c.output<T>(0));
  }
}

void transposes(Schema& s) {
  s.arg("trans_a", 0, "Whether A is transposed first.")
      .arg("trans_b", 0, "Whether B is transposed first.");
}

Product plan_matmul(PlanContext& c) {
  const auto matrix = [&](int i, const char* axis_name, const char* transpose_name) {
    const Shape& shape = c.input(i).shape;
    const int axis = c.axis_arg(axis_name, shape.rank());
    return Operand{
        {}, shape.product(0, axis), shape.product_from(axis), c.bool_arg(transpose_name)};
  };
  const Product p = product_of(c, matrix(0, "axis_a", "trans_a"), matrix(1, "axis_b", "trans_b"));
  if (c.has_input(2)) c.expect_size(2, p.y.matrix_size());
  c.set_output(0, c.input(0).dtype,
               c.has_input(2) ? c.input(2).shape : Shape{p.y.rows(), p.y.columns()});
  return p;
}

OPREG_OPERATOR(MatMul)
    .doc("The matrix product of A and B, each first flattened to a matrix.")
    .input("A", kFloats | kIndices, "The left factor.")
    .input("B", like("A"), "The right factor.")
    .optional_input("like", kTensors, "A tensor whose shape Y takes. Its values are not read.")
    .output("Y", "A matrix, unless `like` is given.")
    .with(transposes)
    .arg("axis_a", 1, "The first dimension of A that counts as columns.")
    .arg("axis_b", 1, "The first dimension of B that counts as columns.")
    .trait(traits::kAlong, "all")
    .trait(traits::kWeights, "B")
    .plan(plan_matmul)
    .cpu(OPREG_EACH(run_product, float, double, int64_t));

// A vector is a row on the left and a column on the right, and is never transposed.
Operand stack_at(const PlanContext& c, int i) {
  const Shape& shape = c.expect_min_rank(i, 1).shape;
  const int rank = shape.rank();
  if (rank == 1) return {{}, 1, shape[0], i == 1};
  return {shape.slice(0, rank - 2), shape[rank - 2], shape[rank - 1],
          c.bool_arg(i == 0 ? "trans_a" : "trans_b")};
}

Shape result_shape(const PlanContext& c, const Product& p) {
  Shape shape = p.y.batch;
  if (c.input(0).rank() > 1) shape.push_back(p.y.rows());
  if (c.input(1).rank() > 1) shape.push_back(p.y.columns());
  return shape.rank() == 0 && !c.bool_arg("scalar_dot") ? Shape{1} : shape;
}

Product plan_batch_matmul(PlanContext& c) {
  const Operand a = stack_at(c, 0), b = stack_at(c, 1);
  if (c.input(0).rank() == 1 || c.input(1).rank() == 1) {
    OPREG_CHECK(!c.bool_arg("matrices_only"), "expected matrices, got a vector; to differentiate ",
                "a product with a vector, give it broadcast=1");
  } else {
    OPREG_CHECK(c.bool_arg("broadcast") || a.batch == b.batch, "the batch dimensions of ",
                c.input_name(0), " are ", a.batch, " and those of ", c.input_name(1), " are ",
                b.batch, "; they must be equal unless broadcast=1");
  }
  const Product p = product_of(c, a, b);
  c.set_output(0, c.input(0).dtype, result_shape(c, p));
  return p;
}

void stacks(Schema& s) {
  s.with(transposes)
      .arg("broadcast", 0, "Whether the batch dimensions broadcast, as in NumPy.")
      .arg("scalar_dot", 0, "Whether two vectors give a 0-d result, not one of shape [1].");
}

OPREG_OPERATOR(BatchMatMul)
    .doc("Matrix products over the last two dimensions, as `numpy.matmul` computes them.")
    .input("A", kFloats | kIndices, "A stack of matrices, or one row.")
    .input("B", like("A"), "A stack of matrices, or one column.")
    .output("Y", "The products.")
    .with(stacks)
    .arg("matrices_only", 0, "Whether to refuse vectors, as gradient nets must.")
    .ignore_args({"use_scratch"})
    .trait(traits::kAlong, "matrix")
    .trait(traits::kWeights, "B")
    .plan(plan_batch_matmul)
    .cpu(OPREG_EACH(run_product, float, double, int64_t));

Product plan_batch_matmul_gradient(PlanContext& c) {
  const Product p = product_of(c, stack_at(c, 0), stack_at(c, 1));
  c.expect_shape(2, result_shape(c, p));
  c.set_output(0, c.input(0));
  c.set_output(1, c.input(1));
  return p;
}

template <class T>
void run_batch_matmul_gradient(RunContext& c, const Product& p) {
  const T *a = c.input<T>(0), *b = c.input<T>(1), *dy = c.input<T>(2);
  if (T* da = c.output<T>(0)) multiply(p.y.batch, p.y, dy, p.b.flipped(), b, p.a, da);
  if (T* db = c.output<T>(1)) multiply(p.y.batch, p.a.flipped(), a, p.y, dy, p.b, db);
}

OPREG_OPERATOR(BatchMatMulGradient)
    .doc("The gradients of a BatchMatMul that broadcasts. Only those that are named are computed.")
    .input("A", kFloats, "As in BatchMatMul.")
    .input("B", like("A"), "As in BatchMatMul.")
    .input("dY", like("A"), "The gradient of Y.")
    .optional_output("dA", "The gradient of A.")
    .optional_output("dB", "The gradient of B.")
    .with(stacks)
    .trait(traits::kGradientOf, "BatchMatMul")
    .plan(plan_batch_matmul_gradient)
    .cpu(OPREG_EACH(run_batch_matmul_gradient, float, double));

}  // namespace
}  // namespace opreg
