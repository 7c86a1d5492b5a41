// What an operator's plan and kernels see.
#pragma once

#include "core/indices.h"
#include "core/random.h"
#include "core/spec.h"

namespace opreg {

class Schema;

// One use of an operator, checked against its schema: its blobs' names and its arguments.
class OperatorContext {
 public:
  const Schema& schema() const { return *schema_; }
  const OperatorSpec& spec() const { return *spec_; }

  int num_inputs() const { return static_cast<int>(spec_->inputs.size()); }
  int num_outputs() const { return static_cast<int>(spec_->outputs.size()); }
  bool has_input(int i) const { return i < num_inputs() && !spec_->inputs[i].empty(); }
  bool has_output(int j) const { return j < num_outputs() && !spec_->outputs[j].empty(); }
  // For messages: "moment ('table_m')".
  std::string input_name(int i) const;

  // Whether the caller gave it, as opposed to its default standing in.
  bool has_arg(std::string_view name) const;
  // Arguments are looked up by name: read them in the plan, not on each run.
  const Argument& arg(std::string_view name) const;
  int64_t int_arg(std::string_view name) const { return typed_arg(name, ArgType::Int).i; }
  int64_t int_arg(std::string_view name, int64_t least, int64_t most = INT64_MAX) const;
  bool bool_arg(std::string_view name) const { return int_arg(name) != 0; }
  double float_arg(std::string_view name) const { return typed_arg(name, ArgType::Float).f; }
  const std::string& string_arg(std::string_view name) const;
  const Ints& ints_arg(std::string_view name) const;
  const std::vector<float>& floats_arg(std::string_view name) const;
  const std::vector<std::string>& strings_arg(std::string_view name) const;
  // In [0, rank).
  int axis_arg(std::string_view name, int rank) const;
  // The position of a string argument's value among `choices`.
  int choice_arg(std::string_view name, std::initializer_list<std::string_view> choices) const;
  // A TensorProto.DataType, by number or by name.
  DType dtype_arg(std::string_view name) const;

 protected:
  OperatorContext(const Schema& schema, const OperatorSpec& spec)
      : schema_(&schema), spec_(&spec) {}

 private:
  const Argument& typed_arg(std::string_view name, ArgType type) const;

  const Schema* schema_;
  const OperatorSpec* spec_;
};

// A plan checks shapes and arguments and sets each output's type and shape. It runs for shape
// inference, and before a kernel whenever an input's type or shape has changed. Input counts and
// types have been checked against the schema by then.
class PlanContext : public OperatorContext {
 public:
  struct Input {
    const TensorInfo* info = nullptr;  // Null if left out.
    const Tensor* value = nullptr;     // Null if only the type and shape are known.
  };
  struct Output {
    TensorInfo info;
    bool deferred = true;
  };
  // Thrown when shape inference would need a value that it does not have.
  struct ValueUnknown {};

  PlanContext(const Schema& schema, const OperatorSpec& spec, std::vector<Input> inputs);
  ~PlanContext();

  const TensorInfo& input(int i) const;
  // For shapes that depend on values. A plan that calls these is made anew for every run.
  const Tensor& input_value(int i);
  Ints input_ints(int i);

  // Each fails with a message that names the input, what was expected and what came.
  const TensorInfo& expect_rank(int i, int rank) const { return expect_rank(i, rank, rank); }
  const TensorInfo& expect_min_rank(int i, int least) const {
    return expect_rank(i, least, kMaxRank);
  }
  const TensorInfo& expect_rank(int i, int least, int most) const;
  void expect_shape(int i, const Shape& shape) const;
  void expect_same_shape(int i, int other) const;
  void expect_size(int i, int64_t size) const;

  // These ignore an optional output that the caller left out.
  void set_output(int j, DType dtype, const Shape& shape);
  void set_output(int j, const TensorInfo& like) { set_output(j, like.dtype, like.shape); }
  // Only the kernel knows the shape, and calls `allocate_output` or `set_output`.
  void defer_output(int j, DType dtype);

  // Typed kernels are chosen by input 0's type, or output 0's without inputs, unless by this.
  void dispatch_on(DType dtype) { dispatch_ = dtype; }

  const std::vector<Output>& outputs() const { return outputs_; }
  DType dispatch() const;
  bool read_values() const { return read_values_; }

 private:
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  DType dispatch_ = DType::Undefined;
  bool read_values_ = false;
};

// A kernel checks data (indices, lengths, labels) before it writes anything, then fills every
// output, which arrives allocated as planned and uninitialised.
class RunContext : public OperatorContext {
 public:
  const Tensor& input(int i) const { return *inputs_[i]; }
  Tensor& output(int j) const { return *outputs_[j]; }

  // Null for an optional input or output that was left out.
  template <class T>
  const T* input(int i) const {
    return i < input_count_ && inputs_[i] ? inputs_[i]->data<T>() : nullptr;
  }
  template <class T>
  T* output(int j) const {
    return j < output_count_ && outputs_[j] ? outputs_[j]->data<T>() : nullptr;
  }

  // The first element of a numeric input, whatever its type.
  double scalar(int i) const;

  // An int32 or int64 input, as it is, or with every element checked to be in [0, limit).
  Indices indices(int i) const;
  Indices checked_indices(int i, int64_t limit) const;
  // The same for lengths: none is negative, and they add up to `total`.
  Indices checked_lengths(int i, int64_t total) const;

  template <class T>
  T& object(int i) const {
    T* object = dynamic_cast<T*>(input(i).object());
    if (!object) fail_object(i);
    return *object;
  }

  // For deferred outputs. `set_output` shares the tensor's elements, or stores an object.
  Tensor& allocate_output(int j, const Shape& shape);
  void set_output(int j, Tensor tensor);

  // A new stream on each call, for operators that declare Effect::Random.
  RandomStream random();

 protected:
  using OperatorContext::OperatorContext;

  const Tensor** inputs_ = nullptr;
  Tensor** outputs_ = nullptr;
  int input_count_ = 0, output_count_ = 0;

 private:
  [[noreturn]] void fail_object(int i) const;
};

}  // namespace opreg
