// Counters that nets on several threads may share.
#include <atomic>

#include "core/operator.h"
#include "core/savable.h"

namespace opreg {
namespace {

constexpr char kSavedType[] = "std::unique_ptr<Counter<int64_t>>";

struct Counter : SavableObject {
  explicit Counter(int64_t start) : count(start) {}
  const char* type_name() const override { return "Counter"; }

  SavedObject save() override {
    Tensor value(DType::Int64, {1});
    *value.data<int64_t>() = count;
    return {kSavedType, value, {}};
  }

  std::atomic<int64_t> count;
};

std::shared_ptr<Object> load_counter(const SavedObject& saved) {
  OPREG_CHECK(saved.tensor.dtype() == DType::Int64 && saved.tensor.size() == 1,
              "the counter is damaged");
  return std::make_shared<Counter>(*saved.tensor.data<int64_t>());
}

void start_arg(Schema& schema) { schema.arg("init_count", 0, "The count to start from."); }

OPREG_OPERATOR(CreateCounter)
    .doc("Creates a counter.")
    .output("counter", "The counter.")
    .with(start_arg)
    .effect(Effect::Stateful)
    .plan(+[](PlanContext& c) {
      c.defer_output(0, DType::Object);
      return c.int_arg("init_count", 0);
    })
    .cpu(+[](RunContext& c, const int64_t& start) {
      c.set_output(0, Tensor(std::make_shared<Counter>(start)));
    })
    .zero_gradient();

void uses_counter(Schema& schema) {
  schema.input("counter", DType::Object, "The counter.").effect(Effect::Stateful).zero_gradient();
}

OPREG_OPERATOR(ResetCounter)
    .doc("Sets a counter.")
    .with(uses_counter)
    .optional_output("previous", "What it was, as an int64 scalar.")
    .with(start_arg)
    .plan(+[](PlanContext& c) {
      c.set_output(0, DType::Int64, {});
      return c.int_arg("init_count", 0);
    })
    .cpu(+[](RunContext& c, const int64_t& start) {
      const int64_t previous = c.object<Counter>(0).count.exchange(start);
      if (c.has_output(0)) *c.output<int64_t>(0) = previous;
    });

// Adds `Step`, and gives the count before that, or as a bool whether it had run out.
template <class Result, int Step>
void declare_step(const char* name, const char* doc) {
  constexpr bool kDone = std::is_same_v<Result, bool>;
  declare(name)
      .doc(doc)
      .with(uses_counter)
      .output(kDone ? "done" : "count", kDone ? "A bool scalar." : "An int64 scalar.")
      .plan(+[](PlanContext& c) { c.set_output(0, dtype_of<Result>, {}); })
      .cpu(+[](RunContext& c) {
        const int64_t before = c.object<Counter>(0).count.fetch_add(Step);
        *c.output<Result>(0) = kDone ? before <= 0 : before;
      });
}

OPREG_DECLARATIONS {
  object_loaders()[kSavedType] = load_counter;
  declare_step<int64_t, 1>("CountUp", "Adds 1 to a counter, and gives what it was.");
  declare_step<int64_t, 0>("RetrieveCount", "Reads a counter.");
  declare_step<bool, -1>("CountDown", "Takes 1 from a counter, and says if it was 0 or less.");
  declare_step<bool, 0>("CheckCounterDone", "Whether a counter is 0 or less.");
}

}  // namespace
}  // namespace opreg
