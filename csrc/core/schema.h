// An operator's declaration: the one source of its validation, shape inference, documentation,
// gradient and generated checks.
#pragma once

#include <typeinfo>

#include "core/context.h"

namespace opreg {

class Procedure;
class Workspace;

// What stops graph passes from folding, moving or dropping an operator.
enum class Effect : uint8_t {
  Random = 1,
  Stateful = 2,    // Reads or changes something other than its tensors, or exists to check them.
  Collective = 4,  // Every rank must run it.
  External = 8,    // Touches files or runs the caller's code.
};

// A fact about an operator that code outside it acts on. core/traits.h has the known ones.
struct Trait {
  const char* name;
};

// The types that an input takes: a set, or whatever an earlier input has.
struct Accepts {
  DTypes dtypes;
  const char* like = nullptr;

  constexpr Accepts(DTypes set) : dtypes(set) {}
  constexpr Accepts(DType dtype) : dtypes(dtype) {}
};

constexpr Accepts like(const char* input) {
  Accepts accepts{DTypes{}};
  accepts.like = input;
  return accepts;
}

// A function with its plan's type erased. `plan_type` lets the registry check that they match.
struct ErasedFunction {
  void (*function)() = nullptr;
  const std::type_info* plan_type = nullptr;
};

struct Planner : ErasedFunction {
  std::shared_ptr<void> (*call)(void (*function)(), PlanContext&) = nullptr;

  Planner() = default;
  template <class Plan>
  Planner(Plan (*plan)(PlanContext&))
      : ErasedFunction{reinterpret_cast<void (*)()>(plan), &typeid(Plan)}, call(invoke<Plan>) {}

 private:
  static std::shared_ptr<void> own(void* plan, void (*destroy)(void*));

  template <class Plan>
  static std::shared_ptr<void> invoke(void (*function)(), PlanContext& c) {
    const auto plan = reinterpret_cast<Plan (*)(PlanContext&)>(function);
    if constexpr (std::is_void_v<Plan>) {
      plan(c);
      return nullptr;
    } else {
      return own(new Plan(plan(c)), [](void* p) { delete static_cast<Plan*>(p); });
    }
  }
};

struct Kernel : ErasedFunction {
  void (*call)(void (*function)(), RunContext&, const void* plan) = nullptr;
  DType dtype = DType::Undefined;  // Undefined serves every type.

  Kernel() = default;
  Kernel(void (*run)(RunContext&), DType type = DType::Undefined);
  template <class Plan>
  Kernel(void (*run)(RunContext&, const Plan&), DType type = DType::Undefined)
      : ErasedFunction{reinterpret_cast<void (*)()>(run), &typeid(Plan)},
        call(invoke<Plan>),
        dtype(type) {}

 private:
  template <class Plan>
  static void invoke(void (*function)(), RunContext& c, const void* plan) {
    reinterpret_cast<void (*)(RunContext&, const Plan&)>(function)(c,
                                                                   *static_cast<const Plan*>(plan));
  }
};

template <size_t N>
struct Kernels {
  Kernel each[N];
};

template <class... Ts, class Instantiate>
Kernels<sizeof...(Ts)> typed_kernels(Instantiate instantiate) {
  return {{Kernel(instantiate(Tag<Ts>{}), dtype_of<Ts>)...}};
}

// The kernels `run<T>` for each listed T. A declared type that has none runs on the kernel of its
// `widened` type, with tensors converted on the way in and rounded once on the way out.
#define OPREG_EACH(run, ...) \
  ::opreg::typed_kernels<__VA_ARGS__>([](auto tag) { return &run<typename decltype(tag)::type>; })

class Schema {
 public:
  enum class Count : uint8_t { One, Optional, Many };
  struct Port {
    std::string name, doc;
    Count count = Count::One;
    int least = 1;  // How many blobs must be given for it.
    DTypes dtypes;
    int like = -1;
  };
  struct Parameter {
    Argument fallback;  // Always has the name and the type.
    std::string doc;
    bool has_default = false, required = false;
  };
  struct InPlace {
    int input, output;  // Ports. Two variadic ports pair up in order.
    bool required;
  };
  enum class GradientKind : uint8_t { Rule, Recipe, Zero, None };
  struct Gradient {
    GradientKind kind = GradientKind::Rule;
    std::string type;
    std::vector<std::string> inputs, outputs;
  };
  struct Binding {
    DeviceType device;
    std::string engine;
    Kernel kernel;
  };
  using ProcedureFactory = std::unique_ptr<Procedure> (*)(const OperatorContext&, Workspace&);
  using Names = std::initializer_list<std::string_view>;

  Schema& doc(std::string_view text);

  // In order. One variadic port may stand anywhere among required ones; optional ones come last.
  Schema& input(std::string_view name, Accepts types, std::string_view doc);
  Schema& optional_input(std::string_view name, Accepts types, std::string_view doc);
  Schema& variadic_input(std::string_view name, Accepts types, std::string_view doc, int least = 1);
  // Variadic, and all of one type.
  Schema& same_type_inputs(std::string_view name, DTypes types, std::string_view doc,
                           int least = 1);
  Schema& output(std::string_view name, std::string_view doc);
  Schema& optional_output(std::string_view name, std::string_view doc);
  Schema& variadic_output(std::string_view name, std::string_view doc, int least = 1);

  // The default gives the type. Flags are ints.
  Schema& arg(std::string_view name, int fallback, std::string_view doc);
  Schema& arg(std::string_view name, int64_t fallback, std::string_view doc);
  Schema& arg(std::string_view name, double fallback, std::string_view doc);
  Schema& arg(std::string_view name, const char* fallback, std::string_view doc);
  // No default: ask `has_arg`. A list that was left out reads as empty.
  Schema& optional_arg(std::string_view name, ArgType type, std::string_view doc);
  Schema& required_arg(std::string_view name, ArgType type, std::string_view doc);
  // Arguments that Caffe2 took and that change nothing here. Other unknown ones draw a warning.
  Schema& ignore_args(Names names);

  // Any output may be given an input's name; the kernel then writes to a buffer of its own. These
  // say that the kernel is also right when the two share one buffer, or that they must.
  Schema& allow_in_place(std::string_view input, std::string_view output);
  Schema& require_in_place(std::string_view input, std::string_view output);

  Schema& effect(Effect effect);
  // Effect::Random, for an operator that adds to what it overwrites. A seed then never makes it
  // repeat the numbers of an earlier run, whose errors would pile up.
  Schema& accumulates_noise();

  // What `value` means depends on the trait; most need none.
  Schema& trait(Trait trait, std::string_view value = {});

  Schema& plan(Planner planner);
  Schema& kernel(DeviceType device, std::string_view engine, const Kernel& kernel);
  template <size_t N>
  Schema& kernel(DeviceType device, std::string_view engine, const Kernels<N>& kernels) {
    for (const Kernel& each : kernels.each) kernel(device, engine, each);
    return *this;
  }
  Schema& cpu(const Kernel& run) { return kernel(DeviceType::CPU, "", run); }
  template <size_t N>
  Schema& cpu(const Kernels<N>& kernels) {
    return kernel(DeviceType::CPU, "", kernels);
  }
  // In place of kernels, for operators that work on the workspace itself. See procedure.h.
  Schema& procedure(ProcedureFactory factory);
  // For declarations that share one plan or factory, which reads it from `schema()->data`.
  Schema& data(std::shared_ptr<void> data);

  // The gradient is one operator, which also gets the arguments that it declares. Its inputs are
  // ports of this operator, or "d" + an output's name; its outputs are "d" + an input's name.
  // Without any of these three calls, a rule in opreg/graph/autodiff/derivatives supplies the
  // gradient.
  Schema& gradient(std::string_view type, Names inputs, Names outputs);
  Schema& zero_gradient();       // Gradients stop here.
  Schema& not_differentiable();  // Reaching this operator is an error.

  // Applies a part that several declarations share.
  Schema& with(void (*part)(Schema&)) {
    part(*this);
    return *this;
  }

  // What was declared.
  struct Fields {
    std::string name, family, doc;
    std::vector<Port> inputs, outputs;
    std::vector<Parameter> parameters;
    std::vector<std::string> ignored_args;
    std::vector<InPlace> in_place;
    uint8_t effects = 0;
    bool accumulates_noise = false;
    std::vector<std::pair<std::string, std::string>> traits;  // Names and values.
    Planner planner;
    std::vector<Binding> kernels;
    ProcedureFactory procedure = nullptr;
    std::shared_ptr<void> data;
    Gradient gradient;
    std::string mistake;  // Declarations run as a library loads, where they cannot throw.
  };
  Schema(std::string_view name, std::string_view family);
  const Fields* operator->() const { return &fields_; }
  const Parameter* find_parameter(std::string_view name) const;

 private:
  Schema& add_input(std::string_view name, Accepts types, std::string_view doc, Count count,
                    int least);
  Parameter& add_parameter(std::string_view name, ArgType type, std::string_view doc);
  Schema& add_in_place(std::string_view input, std::string_view output, bool required);
  int find_port(const std::vector<Port>& ports, std::string_view name);

  Fields fields_;
};

// The port that blob `position` of `count` belongs to.
int port_at(const std::vector<Schema::Port>& ports, int position, int count);

}  // namespace opreg
