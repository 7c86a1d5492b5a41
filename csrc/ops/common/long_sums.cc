#include "ops/common/long_sums.h"

#include "core/convert.h"

namespace opreg {
namespace {

void convert(Tensor& to, const Tensor& from) {
  convert_elements(to.dtype(), to.raw(), from.dtype(), from.raw(), from.size());
}

class InFloat64 : public RunContext {
 public:
  explicit InFloat64(const RunContext& c)
      : RunContext(c),
        copies_(input_count_ + output_count_),
        wide_inputs_(inputs_, inputs_ + input_count_),
        wide_outputs_(outputs_, outputs_ + output_count_) {
    for (int i = 0; i < input_count_; ++i) {
      if (!inputs_[i] || input(i).dtype() != DType::Float32) continue;
      convert(copies_[i] = Tensor(DType::Float64, input(i).shape()), input(i));
      wide_inputs_[i] = &copies_[i];
    }
    for (int j = 0; j < output_count_; ++j) {
      if (!outputs_[j] || output(j).dtype() != DType::Float32) continue;
      wide_outputs_[j] = &(copies_[input_count_ + j] = Tensor(DType::Float64, output(j).shape()));
    }
    inputs_ = wide_inputs_.data();
    outputs_ = wide_outputs_.data();
  }

 private:
  std::vector<Tensor> copies_;
  std::vector<const Tensor*> wide_inputs_;
  std::vector<Tensor*> wide_outputs_;
};

}  // namespace

void run_in_float64(RunContext& c, const std::function<void(RunContext&)>& kernel) {
  InFloat64 wide(c);
  kernel(wide);
  for (int j = 0; j < c.num_outputs(); ++j) {
    if (c.has_output(j)) convert(c.output(j), wide.output(j));
  }
}

}  // namespace opreg
