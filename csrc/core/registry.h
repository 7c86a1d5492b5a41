// The one table of operators, keyed by name, and of their kernels, keyed by device and engine.
#pragma once

#include "core/schema.h"

namespace opreg {

// Null if there is none. Schemas live as long as the process.
const Schema* find_schema(std::string_view name);
// Fails with the nearest name.
const Schema& schema_for(std::string_view name);
std::vector<std::string> operator_names();

// Publishes what `declare` and `extend` have collected, or fails and discards all of it.
void commit_declarations();
// Declares and publishes one operator. Nets that were bound to one that it replaces keep that.
void register_operator(Schema schema, bool replace);
void load_library(const std::string& path);

struct KernelChoice {
  Kernel kernel;
  bool widen = false;  // The kernel is that of `widened(dtype)`.
};

// The first of the comma-separated `engines` that has a kernel, or else the default engine.
KernelChoice choose_kernel(const Schema& schema, DeviceType device, std::string_view engines,
                           DType dtype);

}  // namespace opreg
