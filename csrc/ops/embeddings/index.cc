// Dictionaries that give each new key the next free id, starting from 1. Id 0 means "unknown".
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "core/operator.h"
#include "core/savable.h"
#include "kernels/tables/id_map.h"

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

  // If it fails, neither the index nor `ids` has changed.
  virtual void get(const Tensor& keys, int64_t* ids) = 0;
  virtual void load(const Tensor& keys, int64_t skipped) = 0;
  virtual Tensor store() const = 0;
  virtual int64_t size() const = 0;  // Id 0 counts.

  const DType key_type;
  const int64_t max_elements;
  bool frozen = false;
  std::mutex mutex;

 protected:
  template <class Key>
  [[noreturn]] void fail_full(const Key& key) const {
    OPREG_FAIL("the index is full: the key '", key, "' would take it past its ", max_elements,
               " elements (max_elements)");
  }

  void check_fits(int64_t count) const {
    OPREG_CHECK(count <= max_elements, "cannot load ", count,
                " keys into an index whose max_elements is ", max_elements);
  }
};

class IntegerIndex : public Index {
 public:
  using Index::Index;

  void get(const Tensor& given, int64_t* ids) override {
    const Indices keys = as_keys(given);
    Scratch<int32_t> slots(keys.size);
    if (map_.find(keys, slots.data()) > 0 && !frozen) add_missing(keys, slots.data());
    std::copy_n(slots.data(), keys.size, ids);
  }

  void load(const Tensor& given, int64_t skipped) override {
    const Indices keys = as_keys(given);
    check_fits(keys.size - skipped);
    tables::IdMap loaded;
    for (int64_t k = skipped; k < keys.size; ++k) loaded.append({keys[k], kStamp});
    map_ = std::move(loaded);
  }

  Tensor store() const override {
    Tensor keys(DType::Int64, {map_.size()});
    map_.list(keys.data<int64_t>());
    if (key_type == DType::Int64) return keys;
    Tensor narrow(key_type, keys.shape());
    convert_elements(key_type, narrow.raw(), keys.dtype(), keys.raw(), keys.size());
    return narrow;
  }

  int64_t size() const override { return map_.size() + 1; }

 private:
  static constexpr uint64_t kStamp = 1;  // Keys here do not age.
  static constexpr int64_t kAhead = tables::IdMap::kAhead;

  static Indices as_keys(const Tensor& keys) {
    return {keys.raw(), keys.size(), keys.dtype() == DType::Int64};
  }

  void add_missing(Indices keys, int32_t* slots) {
    const int64_t size_before = size();
    try {
      for (int64_t k = 0; k < keys.size; ++k) {
        if (k + kAhead < keys.size) map_.prefetch(keys[k + kAhead]);
        if (slots[k] != 0 || (slots[k] = map_.find(keys[k])) != 0) continue;
        if (size() >= max_elements) fail_full(keys[k]);
        slots[k] = map_.insert(keys[k], kStamp);
      }
    } catch (...) {
      while (size() > size_before) map_.erase(map_.size());
      throw;
    }
  }

  tables::IdMap map_;
};

class StringIndex : public Index {
 public:
  using Index::Index;

  void get(const Tensor& given, int64_t* result) override {
    const std::string* keys = given.data<std::string>();
    const int64_t size_before = size();
    Scratch<int64_t> ids(given.size());
    for (int64_t k = 0; k < given.size(); ++k) {
      const auto found = ids_.find(keys[k]);
      if (found != ids_.end() || frozen) {
        ids[k] = found != ids_.end() ? found->second : 0;
      } else if (size() < max_elements) {
        ids[k] = size();
        ids_.emplace(keys[k], ids[k]);
      } else {
        for (int64_t added = 0; added < k; ++added) {
          if (ids[added] >= size_before) ids_.erase(keys[added]);
        }
        fail_full(keys[k]);
      }
    }
    std::copy_n(ids.data(), given.size(), result);
  }

  void load(const Tensor& keys, int64_t skipped) override {
    const int64_t count = keys.size() - skipped;
    check_fits(count);
    decltype(ids_) loaded(count);
    for (int64_t id = 1; id <= count; ++id) {
      const std::string& key = keys.data<std::string>()[skipped + id - 1];
      OPREG_CHECK(loaded.emplace(key, id).second, "the key '", key, "' is repeated");
    }
    ids_.swap(loaded);
  }

  Tensor store() const override {
    Tensor keys(DType::String, {size() - 1});
    for (const auto& [key, id] : ids_) keys.data<std::string>()[id - 1] = key;
    return keys;
  }

  int64_t size() const override { return static_cast<int64_t>(ids_.size()) + 1; }

 private:
  std::unordered_map<std::string, int64_t> ids_;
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
  if (keys == DType::String) return std::make_shared<StringIndex>(keys, max_elements);
  return std::make_shared<IntegerIndex>(keys, max_elements);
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

void run_get(RunContext& c) { Locked(c)->get(c.input(1), c.output<int64_t>(0)); }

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
