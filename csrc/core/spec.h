// OperatorDef and NetDef as plain structs. Python parses the protobufs and fills these in.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace opreg {

struct NetSpec;

// `Any` is for declarations only: the operator looks at `Argument::type` itself.
enum class ArgType : uint8_t { Int, Float, String, Ints, Floats, Strings, Tensor, Net, Any };

const char* arg_type_name(ArgType type);

struct Argument {
  std::string name;
  ArgType type = ArgType::Ints;  // An empty list has no type of its own, and arrives as this.
  int64_t i = 0;
  double f = 0;
  std::string s;
  Ints ints;
  std::vector<float> floats;
  std::vector<std::string> strings;
  Tensor tensor;
  std::shared_ptr<const NetSpec> net;
};

struct OperatorSpec {
  std::string type;
  std::vector<std::string> inputs, outputs;  // An empty name leaves out an optional one.
  std::vector<Argument> args;
  Device device;
  std::string engine;
  std::optional<uint64_t> seed;
};

struct NetSpec {
  std::string name;
  std::vector<OperatorSpec> ops;
};

}  // namespace opreg
