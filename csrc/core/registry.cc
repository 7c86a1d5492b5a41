#include "core/registry.h"

#include <dlfcn.h>
#include <pthread.h>

#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "core/operator.h"

namespace opreg {
namespace {

struct Registry {
  std::mutex mutex;  // Guards `schemas`, and their kernels, which a plug-in may add to.
  std::map<std::string, Schema, std::less<>> schemas;
  std::vector<decltype(schemas)::node_type> replaced;  // Each is still at its old address.
  std::map<void*, std::string> refused_libraries;
};

// Never destroyed, since other threads may still run nets at exit.
Registry& registry() {
  static Registry* instance = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *instance;
}

// Loading is serialized by the host, and by the dynamic loader.
struct Pending {
  std::deque<Schema> declared, extended;
};

Pending& pending() {
  static Pending instance;
  return instance;
}

void check_plan_types(const Schema& declared, const Schema& kernels) {
  for (const Schema::Binding& binding : kernels->kernels) {
    const std::type_info *wanted = binding.kernel.plan_type, *made = declared->planner.plan_type;
    OPREG_CHECK(!wanted || (made && *wanted == *made), "a kernel of ", declared->name,
                " takes another type than its plan returns");
  }
}

void check_declaration(const Schema& schema) {
  OPREG_CHECK(schema->mistake.empty(), "in the declaration of ", schema->name, ", ",
              schema->mistake);
  OPREG_CHECK(schema->procedure || (schema->planner.call && !schema->kernels.empty()),
              "the declaration of ", schema->name, " needs a plan and a kernel");
  check_plan_types(schema, schema);
}

const Kernel* find_kernel(const Schema& schema, DeviceType device, std::string_view engine,
                          DType dtype) {
  const Kernel* untyped = nullptr;
  for (const Schema::Binding& binding : schema->kernels) {
    if (binding.device != device || binding.engine != engine) continue;
    if (binding.kernel.dtype == dtype) return &binding.kernel;
    if (binding.kernel.dtype == DType::Undefined) untyped = &binding.kernel;
  }
  return untyped;
}

void check_extension(const Schema& base, const Schema& extension) {
  check_plan_types(base, extension);
  for (const auto& [device, engine, kernel] : extension->kernels) {
    const Kernel* present = find_kernel(base, device, engine, kernel.dtype);
    OPREG_CHECK(!present || present->dtype != kernel.dtype, base->name,
                " already has a kernel for that device, type and engine '", engine, "'");
  }
}

void publish(Pending batch, bool replace = false) {
  const std::lock_guard lock(registry().mutex);
  auto& schemas = registry().schemas;
  std::map<std::string, Schema, std::less<>> added;
  for (Schema& schema : batch.declared) {
    check_declaration(schema);
    const std::string name = schema->name;
    OPREG_CHECK((replace || !schemas.count(name)) && added.emplace(name, std::move(schema)).second,
                "an operator named ", name, " is already registered");
  }
  for (const Schema& extension : batch.extended) {
    const auto& table = added.count(extension->name) ? added : schemas;
    OPREG_CHECK(table.count(extension->name), "cannot add a kernel to ", extension->name,
                ", which is not registered");
    check_extension(table.at(extension->name), extension);
  }
  for (const auto& entry : added) {
    if (auto old = schemas.extract(entry.first)) registry().replaced.push_back(std::move(old));
  }
  schemas.merge(added);
  for (const Schema& extension : batch.extended) {
    for (const auto& [device, engine, kernel] : extension->kernels) {
      schemas.at(extension->name).kernel(device, engine, kernel);
    }
  }
}

}  // namespace

Schema& declare(std::string_view name, const char* file) {
  std::string_view folder = file;
  folder = folder.substr(0, folder.find_last_of('/'));
  return pending().declared.emplace_back(name, folder.substr(folder.find_last_of('/') + 1));
}

Schema& extend(std::string_view name) { return pending().extended.emplace_back(name, ""); }

const Schema* find_schema(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().schemas.find(name);
  return found == registry().schemas.end() ? nullptr : &found->second;
}

const Schema& schema_for(std::string_view name) {
  const Schema* schema = find_schema(name);
  OPREG_CHECK(schema, "no operator is named '", name, "'", suggestion(name, operator_names()));
  return *schema;
}

std::vector<std::string> operator_names() {
  const std::lock_guard lock(registry().mutex);
  std::vector<std::string> names;
  for (const auto& entry : registry().schemas) names.push_back(entry.first);
  return names;
}

void commit_declarations() { publish(std::exchange(pending(), {})); }

void register_operator(Schema schema, bool replace) { publish({{std::move(schema)}, {}}, replace); }

void load_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    const std::string reason = dlerror();
    const size_t symbol = std::min(reason.find("undefined symbol"), reason.find("ymbol not found"));
    OPREG_CHECK(reason.find("5opreg", symbol) == std::string::npos, "cannot load '", path,
                "': it was built for another ABI than this opreg's. ",
                "Rebuild it against the installed opreg (", reason, ")");
    OPREG_FAIL("cannot load '", path, "': ", reason);
  }
  // A library declares its operators only the first time it opens, so a refusal is remembered.
  auto& refused = registry().refused_libraries;
  try {
    commit_declarations();
  } catch (const Error& error) {
    refused[handle] = error.what();
  }
  OPREG_CHECK(!refused.count(handle), "cannot load '", path, "': ", refused[handle]);
}

KernelChoice choose_kernel(const Schema& schema, DeviceType device, std::string_view engines,
                           DType dtype) {
  const std::lock_guard lock(registry().mutex);
  while (true) {
    const std::string_view engine = engines.substr(0, engines.find(','));
    if (const Kernel* exact = find_kernel(schema, device, engine, dtype)) return {*exact, false};
    if (const Kernel* wide = find_kernel(schema, device, engine, widened(dtype)))
      return {*wide, true};
    OPREG_CHECK(!engines.empty(), "there is no kernel for ", dtype);
    engines.remove_prefix(std::min(engines.size(), engine.size() + 1));
  }
}

}  // namespace opreg
