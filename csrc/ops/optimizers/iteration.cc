#include <mutex>

#include "core/procedure.h"
#include "core/savable.h"
#include "core/workspace.h"
#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

void count_one(Tensor& counter, const std::string& name) {
  visit_dtype<int32_t, int64_t>(counter.dtype(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr T kLast = std::numeric_limits<T>::max() - 1;
    T& count = *counter.data<T>();
    OPREG_CHECK(count >= 0 && count <= kLast, "the counter '", name, "' must be from 0 to ", kLast,
                ", got ", count);
    ++count;
  });
}

// A procedure, because old nets name the counter only as an output, which a kernel cannot read.
class Iter : public Procedure {
 public:
  Iter(const std::string& name, Workspace& workspace) : name_(name), blob_(workspace.blob(name)) {}

  void run() override {
    if (blob_->frozen) fail_frozen(name_);
    Tensor& counter = blob_->tensor;
    if (!counter.defined()) *(counter = Tensor(DType::Int64, {1})).data<int64_t>() = 0;
    OPREG_CHECK(kIndices.contains(counter.dtype()) && counter.size() == 1, "the counter '", name_,
                "' must be one int32 or int64, got ", counter.info());
    OPREG_CHECK(counter.writable(), "the counter '", name_, "' is read-only memory");
    count_one(counter, name_);
  }

 private:
  std::string name_;
  std::shared_ptr<Blob> blob_;
};

void plan_iter(PlanContext& c) {
  if (!c.has_input(0)) return c.set_output(0, DType::Int64, {1});
  c.expect_size(0, 1);
  c.set_output(0, c.input(0));
}

OPREG_OPERATOR(Iter)
    .doc("Adds one to a counter, in place.")
    .optional_input("iter", kIndices, "The counter. If left out, the output counts from 0.")
    .output("output_iter", "The counter.")
    .require_in_place("iter", "output_iter")
    .effect(Effect::Stateful)
    .plan(plan_iter)
    .procedure([](const OperatorContext& c, Workspace& workspace) -> std::unique_ptr<Procedure> {
      return std::make_unique<Iter>(c.spec().outputs[0], workspace);
    })
    .not_differentiable();

struct Mutex : SavableObject {
  static constexpr char kSavedType[] = "std::unique_ptr<std::mutex>";
  std::mutex mutex;
  const char* type_name() const override { return "mutex"; }
  SavedObject save() override { return {kSavedType, {}, ""}; }
  static std::shared_ptr<Object> load(const SavedObject&) { return std::make_shared<Mutex>(); }
};

OPREG_DECLARATIONS { object_loaders()[Mutex::kSavedType] = Mutex::load; }

void plan_create_mutex(PlanContext& c) { c.defer_output(0, DType::Object); }
void run_create_mutex(RunContext& c) { c.set_output(0, Tensor(std::make_shared<Mutex>())); }

OPREG_OPERATOR(CreateMutex)
    .doc("Makes a mutex for AtomicIter.")
    .output("mutex", "An unlocked mutex.")
    .effect(Effect::Stateful)
    .plan(plan_create_mutex)
    .cpu(run_create_mutex)
    .not_differentiable();

void plan_atomic_iter(PlanContext& c) {
  c.expect_size(1, 1);
  c.set_output(0, c.input(1));
}

void run_atomic_iter(RunContext& c) {
  const std::lock_guard lock(c.object<Mutex>(0).mutex);
  count_one(c.output(0), c.spec().outputs[0]);
}

OPREG_OPERATOR(AtomicIter)
    .doc("Adds one to a counter, in place, while holding a mutex.")
    .input("mutex", DType::Object, "From CreateMutex.")
    .input("iter", kIndices, "The counter.")
    .output("output_iter", "The counter.")
    .require_in_place("iter", "output_iter")
    .effect(Effect::Stateful)
    .plan(plan_atomic_iter)
    .cpu(run_atomic_iter)
    .not_differentiable();

int64_t plan_row_wise_counter(PlanContext& c) {
  c.expect_size(1, c.input(0).size());
  c.expect_size(3, 1);
  c.set_output(0, c.input(0));
  c.set_output(1, c.input(1));
  return c.int_arg("counter_halflife");
}

void run_row_wise_counter(RunContext& c, const int64_t& halflife) {
  const Indices rows = c.checked_indices(2, c.input(0).size());
  const int64_t now = read_iter(c, 3);
  if (halflife <= 0) return;
  int64_t* last_seen = c.output<int64_t>(0);
  double* counts = c.output<double>(1);
  for (int64_t i = 0; i < rows.size; ++i) {
    const int64_t row = rows[i];
    const double gap = std::max(static_cast<double>(now) - last_seen[row], 0.0);
    counts[row] = 1 + counts[row] * std::exp2(-gap / halflife);
    last_seen[row] = std::max(last_seen[row], now);
  }
}

OPREG_OPERATOR(RowWiseCounter)
    .doc("Counts how often each row is updated, forgetting exponentially.")
    .input("prev_iter", DType::Int64, "For each row, when it was last counted.")
    .input("update_counter", DType::Float64, "For each row, its count then.")
    .input("indices", kIndices, "The rows to count.")
    .input("iter", kIndices, "The present iteration.")
    .output("output_prev_iter", "The new prev_iter.")
    .output("output_update_counter", "The new update_counter.")
    .arg("counter_halflife", -1,
         "Iterations in which a count halves. Unless positive, no counting.")
    .require_in_place("prev_iter", "output_prev_iter")
    .require_in_place("update_counter", "output_update_counter")
    .plan(plan_row_wise_counter)
    .cpu(run_row_wise_counter)
    .not_differentiable();

}  // namespace
}  // namespace opreg::optimizers
