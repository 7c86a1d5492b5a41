// Operator and net specs from Python tuples, and arguments back to Python values.
#include "python/bindings.h"

namespace opreg::python {
namespace {

Argument to_argument(py::handle name, py::handle value) {
  Argument arg;
  arg.name = name.cast<std::string>();
  if (py::isinstance<py::int_>(value)) {
    arg.type = ArgType::Int;
    arg.i = value.cast<int64_t>();
  } else if (py::isinstance<py::float_>(value)) {
    arg.type = ArgType::Float;
    arg.f = value.cast<double>();
  } else if (py::isinstance<py::bytes>(value)) {
    arg.type = ArgType::String;
    arg.s = value.cast<std::string>();
  } else if (py::isinstance<py::tuple>(value)) {
    arg.type = ArgType::Net;
    arg.net = std::make_shared<NetSpec>(to_net_spec(value));
  } else if (py::isinstance<Tensor>(value)) {
    arg.type = ArgType::Tensor;
    arg.tensor = value.cast<Tensor>();
  } else if (!py::isinstance<py::list>(value)) {
    const Tensor floats = from_array(value);
    arg.type = ArgType::Floats;
    arg.floats.assign(floats.data<float>(), floats.data<float>() + floats.size());
  } else if (py::len(value) > 0 && py::isinstance<py::bytes>(value.cast<py::list>()[0])) {
    arg.type = ArgType::Strings;
    arg.strings = value.cast<std::vector<std::string>>();
  } else {
    arg.ints = value.cast<Ints>();
  }
  return arg;
}

}  // namespace

Device numbered_device(int number) {
  OPREG_CHECK(number >= -1 && number <= UINT8_MAX, "no device has the number ", number);
  return number < 0 ? Device{} : Device{DeviceType::CUDA, static_cast<uint8_t>(number)};
}

OperatorSpec to_operator_spec(py::handle op) {
  const auto fields = op.cast<py::tuple>();
  OperatorSpec spec;
  spec.type = fields[0].cast<std::string>();
  spec.inputs = fields[1].cast<std::vector<std::string>>();
  spec.outputs = fields[2].cast<std::vector<std::string>>();
  for (const auto& [name, value] : fields[3].cast<py::dict>()) {
    spec.args.push_back(to_argument(name, value));
  }
  spec.engine = fields[4].cast<std::string>();
  spec.seed = fields[5].cast<std::optional<uint64_t>>();
  spec.device = numbered_device(fields[6].cast<int>());
  return spec;
}

NetSpec to_net_spec(py::handle net) {
  const auto fields = net.cast<py::tuple>();
  NetSpec spec{fields[0].cast<std::string>(), {}};
  for (const py::handle op : fields[1]) spec.ops.push_back(to_operator_spec(op));
  return spec;
}

py::object from_argument(const Argument& arg) {
  py::list items;
  switch (arg.type) {
    case ArgType::Int: return py::int_(arg.i);
    case ArgType::Float: return py::float_(arg.f);
    case ArgType::String: return py::bytes(arg.s);
    case ArgType::Ints: return py::cast(arg.ints);
    case ArgType::Floats: return py::cast(arg.floats);
    case ArgType::Tensor: return to_array(arg.tensor, false);
    case ArgType::Strings:
      for (const std::string& text : arg.strings) items.append(py::bytes(text));
      return std::move(items);
    default: return py::none();
  }
}

}  // namespace opreg::python
