// Tables that gain a row for each new id, and tables in mapped files.
#include <sstream>

#include "core/operator.h"
#include "core/savable.h"
#include "core/traits.h"
#include "kernels/tables/fresh_rows.h"

namespace opreg::tables {
namespace {

using Fresh = GrowingIndex::Fresh;

constexpr char kSavedType[] = "opreg::GrowingIndex";

// Saved as one vector: the ids, the stamps, then the counts.
struct IndexObject : SavableObject, GrowingIndex {
  using GrowingIndex::GrowingIndex;
  const char* type_name() const override { return "GrowingIndex"; }

  SavedObject save() override {
    const std::lock_guard lock(mutex);
    const Saved saved = GrowingIndex::save();
    Tensor all(DType::Int64, {2 * saved.ids.size() + saved.counts.size()});
    int64_t* next = all.data<int64_t>();
    for (const Tensor& part : {saved.ids, saved.stamps, saved.counts}) {
      next = std::copy_n(part.data<int64_t>(), part.size(), next);
    }
    return {kSavedType, all,
            concat({admit_after, " ", max_rows, " ", saved.ids.size(), " ", saved.clock})};
  }
};

std::shared_ptr<Object> load_index(const SavedObject& saved) {
  std::istringstream settings(saved.content);
  int64_t admit_after = 0, max_rows = 0, slots = 0;
  uint64_t clock = 0;
  settings >> admit_after >> max_rows >> slots >> clock;
  Tensor all = saved.tensor;
  OPREG_CHECK(settings && settings.eof() && all.dtype() == DType::Int64 && slots > 0 &&
                  slots <= all.size() / 2,
              "the index is damaged");
  const auto part = [&](int64_t start, int64_t size) {
    return Tensor::borrow({DType::Int64, {}, {size}}, all.data<int64_t>() + start, nullptr, false);
  };
  const auto index = std::make_shared<IndexObject>(admit_after, max_rows);
  index->load({part(0, slots), part(slots, slots), part(2 * slots, all.size() - 2 * slots), clock});
  return index;
}

OPREG_DECLARATIONS { object_loaders()[kSavedType] = load_index; }

using Limits = std::pair<int64_t, int64_t>;

Limits plan_create(PlanContext& c) {
  c.defer_output(0, DType::Object);
  return {c.int_arg("admit_after", 1, Sightings::kMaxCount),
          c.int_arg("max_rows", 1, IdMap::kMaxSize)};
}

void run_create(RunContext& c, const Limits& limits) {
  c.set_output(0, Tensor(std::make_shared<IndexObject>(limits.first, limits.second)));
}

OPREG_OPERATOR(GrowingIndexCreate)
    .doc("Creates an empty index from any ids to the rows of a growing table, from row 1 on.")
    .output("handle", "The index.")
    .arg("admit_after", 1, "How many times an id must come before it gets a row.")
    .arg("max_rows", IdMap::kMaxSize, "Beyond this many, the longest-unused rows make room.")
    .effect(Effect::Stateful)
    .plan(plan_create)
    .cpu(run_create)
    .zero_gradient();

void uses_index(Schema& schema) {
  schema.input("handle", DType::Object, "From GrowingIndexCreate.")
      .effect(Effect::Stateful)
      .zero_gradient();
}

bool plan_get(PlanContext& c) {
  OPREG_CHECK(!c.has_output(1) || !c.bool_arg("is_test"), "there are no fresh rows with is_test");
  OPREG_CHECK(c.has_output(1) || c.bool_arg("is_test"), "without is_test, `fresh` is needed");
  c.set_output(0, DType::Int32, c.input(1).shape);
  c.defer_output(1, DType::Int64);
  return c.bool_arg("is_test");
}

// Through a copy, since the step may be refused after some of the ids.
void run_get(RunContext& c, const bool& is_test) {
  auto& index = c.object<IndexObject>(0);
  const std::lock_guard lock(index.mutex);
  if (is_test) return index.find(c.indices(1), c.output<int32_t>(0));
  Scratch<int32_t> slots(c.input(1).size());
  const std::vector<Fresh> fresh = index.admit(c.indices(1), slots.data(), UINT64_MAX);
  index.end_step();
  std::copy_n(slots.data(), c.input(1).size(), c.output<int32_t>(0));
  void* pairs = c.allocate_output(1, {static_cast<int64_t>(fresh.size()), 2}).raw();
  std::copy(fresh.begin(), fresh.end(), static_cast<Fresh*>(pairs));
}

OPREG_OPERATOR(GrowingIndexGet)
    .doc(
        "The row of each id, or 0 for one that has none. In training, each run is one step: it "
        "counts and admits ids, and may evict any row that it does not read.")
    .with(uses_index)
    .input("ids", kIndices, "All of the step's ids, in any shape.")
    .output("rows", "An int32 row for each id.")
    .optional_output("fresh", "In training, a (row, id) pair for each admission, for GrowRows.")
    .arg("is_test", 0, "Whether to leave the index as it is.")
    .trait(traits::kAssignsRows)
    .plan(plan_get)
    .cpu(run_get);

int64_t plan_evict(PlanContext& c) {
  c.set_output(0, DType::Int64, {});
  return c.int_arg("idle_steps", 0);
}

void run_evict(RunContext& c, const int64_t& idle_steps) {
  auto& index = c.object<IndexObject>(0);
  const std::lock_guard lock(index.mutex);
  *c.output<int64_t>(0) = index.evict(idle_steps, UINT64_MAX);
}

OPREG_OPERATOR(GrowingIndexEvict)
    .doc("Drops the ids that none of the last steps read. New ids take their rows.")
    .with(uses_index)
    .output("count", "How many were dropped.")
    .required_arg("idle_steps", ArgType::Int, "The number of those steps.")
    .plan(plan_evict)
    .cpu(run_evict);

void plan_ids(PlanContext& c) { c.defer_output(0, DType::Int64); }

void run_ids(RunContext& c) {
  auto& index = c.object<IndexObject>(0);
  const std::lock_guard lock(index.mutex);
  index.map().list(c.allocate_output(0, {index.map().size()}).data<int64_t>());
}

OPREG_OPERATOR(GrowingIndexIds)
    .doc("The ids that have a row, in the order of their rows.")
    .with(uses_index)
    .output("ids", "An int64 vector.")
    .plan(plan_ids)
    .cpu(run_ids);

int64_t plan_grow(PlanContext& c) {
  const TensorInfo& table = c.expect_min_rank(0, 1);
  if (c.has_input(1)) c.expect_shape(1, {c.expect_rank(1, 2).shape[0], 2});
  if (c.has_input(2)) {
    const int64_t choices = c.expect_min_rank(2, 1).shape[0];
    OPREG_CHECK(choices > 0 && choices <= INT32_MAX, c.input_name(2), " has ", choices, " rows");
    c.expect_shape(2, table.shape.with(0, choices));
  }
  c.defer_output(0, table.dtype);
  return c.int_arg("seed");
}

void run_grow(RunContext& c, const int64_t& seed) {
  const int64_t count = c.has_input(1) ? c.input(1).shape()[0] : 0;
  const auto* given = reinterpret_cast<const Fresh*>(c.input<int64_t>(1));
  const std::vector<Fresh> fresh(given, given + count);  // It may lie in the table's memory.
  const int64_t had = c.input(0).shape()[0];
  int64_t rows = std::max<int64_t>(had, 1);
  for (const Fresh& row : fresh) {
    OPREG_CHECK(row.slot > 0 && row.slot <= std::max<int64_t>(had, 1) + count - 1, "row ", row.slot,
                " cannot be one of ", count, " fresh rows of ", c.input_name(0), ", which has ",
                had);
    rows = std::max(rows, row.slot + 1);
  }
  OPREG_CHECK(c.input(0).writable(), c.input_name(0), " is read-only memory");
  Tensor table = rows > had ? grown(c.input(0), rows) : c.input(0);
  clear_blank_row(table);
  start_rows(table, fresh.data(), count, c.has_input(2) ? &c.input(2) : nullptr, seed);
  c.set_output(0, std::move(table));
}

OPREG_OPERATOR(GrowRows)
    .doc(
        "Gives a growing table, or an optimizer's state for one, its fresh rows, without copying "
        "the others. Row 0, which unknown ids read, is made zeros.")
    .input("X", kFloats | DType::Int64, "The rows so far.")
    .optional_input("fresh", DType::Int64, "From GrowingIndexGet: pairs with distinct rows.")
    .optional_input("sample", DType::Float32,
                    "Rows like those of X. Each fresh element is drawn from its column of these, "
                    "by the seed and the id alone. Without them it is zero.")
    .output("Y", "X itself, with as many rows as it needs.")
    .arg("seed", 0, "Decides the draws.")
    .require_in_place("X", "Y")
    .effect(Effect::Stateful)
    .plan(plan_grow)
    .cpu(run_grow);

TensorInfo plan_mapped(PlanContext& c) {
  const Shape first = !c.has_input(0)                ? Shape()
                      : c.bool_arg("input_as_shape") ? Shape(c.input_ints(0))
                                                     : c.input(0).shape;
  const TensorInfo info = {c.dtype_arg("dtype"), {}, first + Shape(c.ints_arg("extra_shape"))};
  OPREG_CHECK(kPlain.contains(info.dtype), "a file cannot hold ", info.dtype);
  OPREG_CHECK(!c.string_arg("folder").empty(), "folder must not be empty");
  c.defer_output(0, info.dtype);
  return info;
}

void run_mapped(RunContext& c, const TensorInfo& info) {
  c.set_output(0, reserved_zeros(info.dtype, info.shape, c.string_arg("folder")));
}

OPREG_OPERATOR(MappedZeros)
    .doc(
        "Zeros in a mapped file, of which only the pages in use take memory. The file goes when "
        "the tensor does.")
    .optional_input("like", kTensors, "Its shape comes first.")
    .output("Y", "The zeros.")
    .required_arg("folder", ArgType::String, "Where to make the file.")
    .optional_arg("extra_shape", ArgType::Ints, "The further dimensions.")
    .arg("input_as_shape", 0, "Whether the input's values are the shape.")
    .arg("dtype", 1, "A TensorProto.DataType.")
    .effect(Effect::External)
    .plan(plan_mapped)
    .cpu(run_mapped)
    .zero_gradient();

}  // namespace
}  // namespace opreg::tables
