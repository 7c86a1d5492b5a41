// Optimizer steps on a host's tensors.
#include "core/registry.h"
#include "core/traits.h"
#include "ops/optimizers/jobs.h"
#include "python/lookup_reader.h"

namespace opreg::python {
namespace {

using namespace optimizers;

// The ids of a step, and then its Totals.
using Measures = std::array<double, 4>;

Settings settings_for(const std::string& name, const py::dict& given) {
  const Schema& schema = schema_for(name);
  const auto is_rule = [](const auto& trait) { return trait.first == traits::kUpdateRule.name; };
  OPREG_CHECK(std::any_of(schema->traits.begin(), schema->traits.end(), is_rule), name,
              " is not an update rule");
  return read_settings(*static_cast<const Layout*>(schema->data.get()), [&](const char* key) {
    if (given.contains(key)) return given[key].cast<double>();
    const Argument& fallback = schema.find_parameter(key)->fallback;
    return fallback.type == ArgType::Int ? static_cast<double>(fallback.i) : fallback.f;
  });
}

// Checks the tensors of jobs, and keeps their memory alive.
class JobReader {
 public:
  explicit JobReader(const Host& host) : host_(host), lookups_(host) {}

  // (settings, lr, earlier steps, noise, parameter's number, param, states, grad, ids or None).
  // In place of a tensor, the gradient may be a list of the table's lookups. A shard's job may
  // end with the sums of what `measure` gave for all the shards.
  Job read(const py::tuple& fields) {
    const auto& settings = fields[0].cast<const Settings&>();
    const Definition& definition = settings.layout->definition;
    Job job = {&settings, settings.rule, fields[2].cast<int64_t>(), {}, {}};
    OPREG_CHECK(job.earlier_steps >= 0 && job.earlier_steps < INT64_MAX,
                "the count of steps must not be negative, got ", job.earlier_steps);
    set_rate(definition, job.rule, fields[1].cast<double>());

    const Foreign param = tensor(fields[5], "a parameter", kStored);
    const Shape& shape = param.shape;
    const int64_t rows = shape.rank() > 0 ? shape[0] : 1, width = shape.product_from(1);
    Walk& walk = job.walk;
    if (py::isinstance<py::list>(fields[7])) {
      const auto& uses = uses_.emplace_back(lookups_.uses(fields[7], rows, width));
      walk = Walk::over_uses(uses.data(), uses.size());
    } else if (fields[8].is_none()) {
      const Foreign grad = tensor(fields[7], "a gradient", kStored);
      expect_shape(grad, "a gradient", shape);
      walk = definition.row_state.bits ? Walk::over_rows(rows, width)
                                       : Walk::over_elements(shape.size());
      walk.grad = rows_of(grad, walk.width);
    } else {
      const Foreign grad = tensor(fields[7], "a gradient", kStored);
      const Indices ids = tensor(fields[8], "ids", kIndices).as_indices("ids");
      expect_shape(grad, "a sparse gradient", Shape{ids.size} + shape.from(shape.rank() > 0));
      check_ids(ids, rows);
      walk = Walk::over_indices(ids, width);
      walk.grad = rows_of(grad, width);
      walk.summed = settings.summed;
    }
    walk.scale = settings.grad_scale;
    walk.weight_decay = settings.weight_decay;
    walk.row_state = definition.row_state.bits != 0;

    job.param_bytes = shape.size() * element_size(param.dtype);
    job.tables.param = rows_of(param, walk.width);
    job.tables.stochastic = settings.stochastic;
    job.tables.random = RandomStream{mix_bits(fields[3].cast<uint64_t>())};
    job.tables.random = job.tables.random.fork(fields[4].cast<uint64_t>());
    read_states(job, fields[6].cast<py::list>(), shape);
    if (fields.size() > 9) {
      const auto [ids, param_param, param_grad, grad_grad] = fields[9].cast<Measures>();
      if (ids > 0) job.totals = {param_param, param_grad, grad_grad};
    }
    return job;
  }

 private:
  // A state for each element may be None: it then reads as zeros, and is not kept.
  void read_states(Job& job, const py::list& states, const Shape& shape) {
    const Definition& definition = job.settings->layout->definition;
    OPREG_CHECK(states.size() == definition.states.size(), "the rule has ",
                definition.states.size(), " states, got ", states.size());
    Rows* next = job.tables.states;
    for (size_t k = 0; k < states.size(); ++k) {
      const char* name = definition.states[k].name.c_str();
      const Per per = definition.states[k].per;
      if (per == Per::Element) {
        Rows& rows = *next++;
        if (states[k].is_none()) continue;
        const Foreign state = tensor(states[k], name, kStored);
        expect_shape(state, name, definition.paired ? shape + Shape{2} : shape);
        rows = rows_of(state, job.walk.width << definition.paired);
      } else if (per == Per::Row) {
        const Foreign state = tensor(states[k], name, definition.row_state);
        expect_shape(state, name, shape.rank() > 0 ? Shape{shape[0]} : shape);
        job.tables.row_state = rows_of(state, 1);
      } else {
        const Foreign state = tensor(states[k], name, DType::Float32);
        expect_shape(state, name, {1});
        job.tensor_state = static_cast<float*>(state.data);
      }
    }
  }

  Foreign tensor(py::handle given, const char* name, DTypes dtypes) {
    Foreign read = host_.read(given);
    OPREG_CHECK(dtypes.contains(read.dtype), name, " cannot be ", read.dtype);
    OPREG_CHECK(read.is_contiguous(), name, " must be contiguous");
    capsules_.push_back(std::move(read.capsule));
    return read;
  }

  static void expect_shape(const Foreign& given, const char* name, const Shape& shape) {
    OPREG_CHECK(given.shape == shape, name, " must have shape ", shape, ", got ", given.shape);
  }

  static Rows rows_of(const Foreign& given, int64_t width) {
    return Rows::packed(given.data, row_format(given.dtype), width);
  }

  const Host& host_;
  LookupReader lookups_;
  std::vector<std::vector<lookup::Use>> uses_;
  std::vector<py::object> capsules_;
};

// Checks every job before it writes anything.
void update(const Host& host, const py::list& given, int threads) {
  JobReader reader(host);
  std::vector<Job> jobs;
  jobs.reserve(given.size());
  for (const py::handle fields : given) jobs.push_back(reader.read(fields.cast<py::tuple>()));
  host.run(threads, [&] { run_jobs(jobs); });
}

Measures measure(const Host& host, const py::tuple& fields, int threads) {
  JobReader reader(host);
  const Job job = reader.read(fields);
  Totals totals;
  host.run(threads, [&] { totals = total_products(job.walk, job.tables.param); });
  return {static_cast<double>(job.walk.count), totals.param_param, totals.param_grad,
          totals.grad_grad};
}

}  // namespace

void bind_rules(py::module_& module, py::class_<Host>& host) {
  py::class_<Settings>(module, "RuleSettings")
      .def(py::init(&settings_for))
      .def_property_readonly("needs_norms", [](const Settings& settings) {
        return settings.layout->definition.norms;
      });
  host.def("update", update).def("measure", measure);
}

}  // namespace opreg::python
