// Dictionaries that give each new key the next free id, starting from 1. Id 0 means "unknown".
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "core/operator.h"
#include "core/savable.h"

namespace opreg {
namespace {

constexpr char kSavedType[] = "std::unique_ptr<caffe2::IndexBase>";

// Nets on several threads may share one.
class Index : public SavableObject {
 public:
  Index(DType key_type, int64_t max_elements) : key_type(key_type), max_elements(max_elements) {}
  const char* type_name() const override { return "Index"; }

  SavedObject save() override {
    const std::lock_guard lock(mutex);
    return {kSavedType, store(), concat({max_elements, frozen ? " 1" : " 0"})};
  }

  virtual void get(const Tensor& keys, int64_t* ids) = 0;
  virtual void load(const Tensor& keys, int64_t skipped) = 0;
  virtual Tensor store() const = 0;
  virtual int64_t size() const = 0;  // Id 0 counts.

  const DType key_type;
  const int64_t max_elements;
  bool frozen = false;
  std::mutex mutex;
};

// Integer keys of both widths are held as int64.
template <class Key>
class IndexOf : public Index {
 public:
  using Index::Index;

  void get(const Tensor& keys, int64_t* ids) override {
    const int64_t size_before = size();
    for (int64_t k = 0; k < keys.size(); ++k) {
      const auto found = ids_.find(key_at(keys, k));
      if (found != ids_.end() || frozen) {
        ids[k] = found != ids_.end() ? found->second : 0;
      } else if (size() < max_elements) {
        ids[k] = size();
        ids_.emplace(key_at(keys, k), ids[k]);
      } else {
        for (int64_t added = 0; added < k; ++added) {
          if (ids[added] >= size_before) ids_.erase(key_at(keys, added));
        }
        OPREG_FAIL("the index is full: the key '", key_at(keys, k), "' would take it past its ",
                   max_elements, " elements (max_elements)");
      }
    }
  }

  void load(const Tensor& keys, int64_t skipped) override {
    const int64_t count = keys.size() - skipped;
    OPREG_CHECK(count <= max_elements, "cannot load ", count,
                " keys into an index whose max_elements is ", max_elements);
    Map loaded(count);
    for (int64_t id = 1; id <= count; ++id) {
      const Key& key = key_at(keys, skipped + id - 1);
      OPREG_CHECK(loaded.emplace(key, id).second, "the key '", key, "' is repeated");
    }
    ids_.swap(loaded);
  }

  Tensor store() const override {
    Tensor keys(dtype_of<Key>, {size() - 1});
    for (const auto& [key, id] : ids_) keys.data<Key>()[id - 1] = key;
    if (key_type == dtype_of<Key>) return keys;
    Tensor narrow(key_type, keys.shape());
    convert_elements(key_type, narrow.raw(), keys.dtype(), keys.raw(), keys.size());
    return narrow;
  }

  int64_t size() const override { return static_cast<int64_t>(ids_.size()) + 1; }

 private:
  using Map = std::unordered_map<Key, int64_t>;

  static decltype(auto) key_at(const Tensor& keys, int64_t k) {
    if constexpr (std::is_same_v<Key, std::string>) {
      return keys.data<Key>()[k];
    } else {
      return Indices{keys.raw(), keys.size(), keys.dtype() == DType::Int64}[k];
    }
  }

  Map ids_;
};

// Input 0, locked for as long as this lives.
struct Locked {
  explicit Locked(const RunContext& c) : index(c.object<Index>(0)), lock(index.mutex) {
    OPREG_CHECK(!c.has_input(1) || c.input(1).dtype() == index.key_type, c.input_name(1),
                " must be ", index.key_type, " like the index's keys, got ", c.input(1).dtype());
  }
  Index* operator->() const { return &index; }

  Index& index;
  std::lock_guard<std::mutex> lock;
};

constexpr DTypes kKeys = kIndices | DType::String;

int64_t plan_create(PlanContext& c) {
  c.defer_output(0, DType::Object);
  return c.int_arg("max_elements", 1);
}

std::shared_ptr<Index> make_index(DType keys, int64_t max_elements) {
  if (keys == DType::String) return std::make_shared<IndexOf<std::string>>(keys, max_elements);
  return std::make_shared<IndexOf<int64_t>>(keys, max_elements);
}

std::shared_ptr<Object> load_index(const SavedObject& saved) {
  std::istringstream settings(saved.content);
  int64_t max_elements = 0;
  bool frozen = false;
  settings >> max_elements >> frozen;
  OPREG_CHECK(
      settings && settings.eof() && max_elements > 0 && kKeys.contains(saved.tensor.dtype()),
      "the index is damaged");
  const auto index = make_index(saved.tensor.dtype(), max_elements);
  index->load(saved.tensor, 0);
  index->frozen = frozen;
  return index;
}

template <DType Keys>
void run_create(RunContext& c, const int64_t& max_elements) {
  c.set_output(0, Tensor(make_index(Keys, max_elements)));
}

void declare_create(const char* name, DType keys, Kernel run) {
  declare(name)
      .doc(concat({"Creates an empty dictionary from ", keys, " keys to consecutive ids."}))
      .output("handle", "The index.")
      .arg("max_elements", INT32_MAX, "The most ids that it may give out, counting id 0.")
      .effect(Effect::Stateful)
      .plan(plan_create)
      .cpu(run)
      .zero_gradient();
}

OPREG_DECLARATIONS {
  object_loaders()[kSavedType] = load_index;
  declare_create("IntIndexCreate", DType::Int32, run_create<DType::Int32>);
  declare_create("LongIndexCreate", DType::Int64, run_create<DType::Int64>);
  declare_create("StringIndexCreate", DType::String, run_create<DType::String>);
}

void uses_index(Schema& schema) {
  schema.input("handle", DType::Object, "The index.").effect(Effect::Stateful).zero_gradient();
}

void plan_get(PlanContext& c) { c.set_output(0, DType::Int64, c.input(1).shape); }

// Through a copy, since the index may turn out to be full after some of the keys.
void run_get(RunContext& c) {
  Scratch<int64_t> ids(c.input(1).size());
  Locked(c)->get(c.input(1), ids.data());
  std::copy_n(ids.data(), c.input(1).size(), c.output<int64_t>(0));
}

OPREG_OPERATOR(IndexGet)
    .doc("The id of each key. A new key gets the next free id, or 0 if the index is frozen.")
    .with(uses_index)
    .input("keys", kKeys, "Keys, in any shape.")
    .output("indices", "An int64 id for each key.")
    .plan(plan_get)
    .cpu(run_get);

int64_t plan_load(PlanContext& c) {
  const int64_t skipped = c.bool_arg("skip_first_entry");
  OPREG_CHECK(c.input(1).size() >= skipped, c.input_name(1), " has no first entry to skip");
  c.defer_output(0, DType::Object);
  return skipped;
}

void run_load(RunContext& c, const int64_t& skipped) {
  Locked(c)->load(c.input(1), skipped);
  c.set_output(0, c.input(0));
}

OPREG_OPERATOR(IndexLoad)
    .doc("Replaces the contents of an index: the keys get the ids 1, 2, 3 and so on.")
    .with(uses_index)
    .input("items", kKeys, "Distinct keys.")
    .output("loaded", "The same index.")
    .arg("skip_first_entry", 0, "Whether the first key is a placeholder for id 0.")
    .plan(plan_load)
    .cpu(run_load);

void plan_freeze(PlanContext& c) { c.defer_output(0, DType::Object); }

void run_freeze(RunContext& c) {
  Locked(c)->frozen = true;
  c.set_output(0, c.input(0));
}

OPREG_OPERATOR(IndexFreeze)
    .doc("Stops an index from taking new keys, which from then on get id 0.")
    .with(uses_index)
    .output("frozen", "The same index.")
    .plan(plan_freeze)
    .cpu(run_freeze);

void plan_size(PlanContext& c) { c.set_output(0, DType::Int64, {}); }

void run_size(RunContext& c) { *c.output<int64_t>(0) = Locked(c)->size(); }

OPREG_OPERATOR(IndexSize)
    .doc("How many ids an index has given out, counting id 0.")
    .with(uses_index)
    .output("size", "An int64 scalar.")
    .plan(plan_size)
    .cpu(run_size);

void plan_store(PlanContext& c) {
  const auto* index = dynamic_cast<const Index*>(c.input_value(0).object());
  OPREG_CHECK(index, c.input_name(0), " does not hold an index");
  c.defer_output(0, index->key_type);
  c.set_output(1, DType::Int64, {});
  c.set_output(2, DType::Bool, {});
}

void run_store(RunContext& c) {
  const Locked index(c);
  c.set_output(0, index->store());
  if (c.has_output(1)) *c.output<int64_t>(1) = index->max_elements;
  if (c.has_output(2)) *c.output<bool>(2) = index->frozen;
}

OPREG_OPERATOR(IndexStore)
    .doc("The keys of an index in the order of their ids, as IndexLoad takes them.")
    .with(uses_index)
    .output("items", "The keys with the ids 1, 2, 3 and so on.")
    .optional_output("max_elements", "The limit that the index was created with.")
    .optional_output("frozen", "Whether the index is frozen.")
    .plan(plan_store)
    .cpu(run_store);

}  // namespace
}  // namespace opreg
