#include <functional>

#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

// The factor of `base_lr` at an iteration.
using Schedule = std::function<double(int64_t)>;

constexpr std::string_view kPartPrefix = "sub_policy_";

// The arguments of one policy: the operator's own, or those of a part of a composite policy.
class Settings {
 public:
  Settings(const OperatorContext& c, std::string prefix) : c_(c), prefix_(std::move(prefix)) {}

  Settings part(size_t i) const { return {c_, concat({kPartPrefix, i, "_"})}; }
  bool is_part() const { return !prefix_.empty(); }
  double base_lr() const { return c_.float_arg("base_lr"); }
  const Ints& part_lengths() const { return c_.ints_arg("sub_policy_num_iters"); }
  std::string name(std::string_view key) const { return concat({prefix_, key}); }

  const std::string& text(std::string_view key) const {
    const Argument& arg = find(key);
    OPREG_CHECK(arg.type == ArgType::String, "argument '", name(key), "' must be a string");
    return arg.s;
  }

  double number(std::string_view key) const {
    const Argument& arg = find(key);
    if (arg.type == ArgType::Int) return static_cast<double>(arg.i);
    OPREG_CHECK(arg.type == ArgType::Float && std::isfinite(arg.f), "argument '", name(key),
                "' must be a finite number");
    return arg.f;
  }

  // For an argument whose default depends on the policy.
  double number(std::string_view key, double fallback) const {
    return c_.has_arg(name(key)) ? number(key) : fallback;
  }

  // Small enough that two can be added.
  int64_t count(std::string_view key, int64_t least = 0) const {
    const double value = number(key);
    OPREG_CHECK(value >= least && value == std::floor(value), "argument '", name(key),
                "' must be a whole number of at least ", least, ", got ", value);
    return static_cast<int64_t>(std::min(value, 0x1p61));
  }

 private:
  const Argument& find(std::string_view key) const {
    const std::string wanted = name(key);
    for (const Argument& given : c_.spec().args) {
      if (given.name == wanted) return given;
    }
    const Schema::Parameter& parameter = *c_.schema().find_parameter(key);
    OPREG_CHECK(parameter.has_default, "argument '", wanted, "' is required by this policy");
    return parameter.fallback;
  }

  const OperatorContext& c_;
  std::string prefix_;
};

Schedule constant(double factor) {
  return [=](int64_t) { return factor; };
}

Schedule switch_at(int64_t when, Schedule before, Schedule after) {
  return [=](int64_t i) { return i < when ? before(i) : after(i); };
}

// `next` starts from its own beginning.
Schedule followed_by(Schedule first, int64_t length, Schedule next) {
  return switch_at(length, std::move(first), [=](int64_t i) { return next(i - length); });
}

Schedule warm_up(double start, int64_t length, Schedule next) {
  const auto ramp = [=](int64_t i) { return start + (1 - start) * i / length; };
  return followed_by(ramp, length, std::move(next));
}

Schedule hold_then_warm_up(const Settings& s, Schedule next) {
  const double start = s.number("start_warmup_multiplier");
  return followed_by(constant(start), s.count("constant_warmup_num_iter"),
                     warm_up(start, s.count("linear_warmup_num_iter"), std::move(next)));
}

Schedule step(double gamma, int64_t size) {
  return [=](int64_t i) { return std::pow(gamma, static_cast<double>(i / size)); };
}

Schedule inverse(const Settings& s, double floor) {
  const double gamma = s.number("gamma"), power = s.number("power");
  return [=](int64_t i) { return std::max(std::pow(1 + gamma * i, -power), floor); };
}

Schedule polynomial(const Settings& s) {
  const double length = s.count("max_iter", 1), power = s.number("power");
  return [=](int64_t i) { return std::pow(1 - i / length, power); };
}

Schedule alternate(const Settings& s) {
  const int64_t on = s.count("active_period"), off = s.count("inactive_period", on == 0);
  const bool on_first = s.number("active_first") != 0;
  return [=](int64_t i) { return on_first ? i % (on + off) < on : i % (on + off) >= off; };
}

// As in Caffe2, `multiplier_2` is a floor, so the slope must fall.
Schedule slope(const Settings& s) {
  const int64_t start = s.count("num_iter_1"), end = s.count("num_iter_2", start + 1);
  const double from = s.number("multiplier_1", 0), to = s.number("multiplier_2", 0);
  return followed_by(constant(from), start, [=](int64_t i) {
    return std::max(from + (to - from) * i / std::max<int64_t>(end - start, 1), to);
  });
}

// Smith 2017.
Schedule triangles(const Settings& s, double max_lr, int64_t half_period, double decay) {
  OPREG_CHECK(s.base_lr() != 0, "argument 'base_lr' must not be 0 in a cyclical policy");
  const double height = std::abs(max_lr / s.base_lr()) - 1;
  return [=](int64_t i) {
    const double phase = static_cast<double>(i % (2 * half_period)) / half_period;
    return 1 + height * (1 - std::abs(phase - 1)) * std::pow(decay, i / (2 * half_period));
  };
}

// Loshchilov and Hutter 2017.
Schedule cosine(const Settings& s, const std::string& prefix) {
  const double low = s.number(prefix + "min_lr"), high = s.number(prefix + "max_lr", 0.5);
  const double first = s.count(prefix + "period", 1), growth = s.number(prefix + "t_mult");
  const double shrink = s.number(prefix + "lr_shrink");
  OPREG_CHECK(growth > 0, "argument '", s.name(prefix + "t_mult"), "' must be above 0, got ",
              growth);
  return [=](int64_t i) {
    const auto start_of = [&](double cycle) {
      return first * (growth == 1 ? cycle : (std::pow(growth, cycle) - 1) / (growth - 1));
    };
    double cycle = std::floor(
        growth == 1 ? i / first : std::log1p(i / first * (growth - 1)) / std::log(growth));
    if (start_of(cycle + 1) <= i) ++cycle;  // The logarithms may round down at a restart.
    const double phase = (i - start_of(cycle)) / (first * std::pow(growth, cycle));
    return std::pow(shrink, cycle) * (low + (high - low) * (1 + std::cos(M_PI * phase)) / 2);
  };
}

Schedule make_schedule(const Settings& s);

// Each part sees the iteration itself, and includes the one at which it ends.
Schedule composite(const Settings& s) {
  OPREG_CHECK(!s.is_part(), "argument '", s.name("policy"), "' cannot be 'composite' again");
  OPREG_CHECK(!s.part_lengths().empty(), "argument 'sub_policy_num_iters' must not be empty");
  struct Part {
    int64_t last;
    double scale;
    Schedule schedule;
  };
  std::vector<Part> parts;
  for (const int64_t length : s.part_lengths()) {
    OPREG_CHECK(length > 0, "argument 'sub_policy_num_iters' must be positive, got ", length);
    const Settings part = s.part(parts.size());
    parts.push_back({checked_add(parts.empty() ? 0 : parts.back().last, length),
                     part.number("lr_scale"), make_schedule(part)});
  }
  return [parts = std::move(parts)](int64_t i) {
    const Part* part = parts.data();
    while (i > part->last && part != &parts.back()) ++part;
    return part->scale * part->schedule(i);
  };
}

Schedule make_schedule(const Settings& s) {
  const std::string& policy = s.text("policy");
  std::vector<std::string> known;
  const auto is = [&](const char* name) { return known.emplace_back(name) == policy; };
  const auto factor = [&](const char* name) { return constant(s.number(name)); };
  if (is("fixed")) return constant(1);
  if (is("step")) return step(s.number("gamma"), s.count("stepsize", 1));
  if (is("exp")) return step(s.number("gamma"), 1);
  if (is("inv")) return inverse(s, 0);
  if (is("poly")) return polynomial(s);
  if (is("alter")) return alternate(s);
  if (is("slope")) return slope(s);
  if (is("cosine")) return cosine(s, "");
  if (is("composite")) return composite(s);
  if (is("gate"))
    return switch_at(s.count("num_iter"), factor("multiplier_1"), factor("multiplier_2"));
  if (is("constantWarmup"))
    return switch_at(s.count("num_iter"), factor("multiplier"), constant(1));
  if (is("linearWarmup"))
    return warm_up(s.number("start_multiplier"), s.count("num_iter"), constant(1));
  if (is("pieceWarmup")) {
    return switch_at(s.count("n1"), factor("m1"),
                     switch_at(s.count("n2"), factor("m2"), factor("m3")));
  }
  if (is("hill")) {
    return warm_up(s.number("start_multiplier"), s.count("num_iter"),
                   inverse(s, s.number("end_multiplier")));
  }
  if (is("cyclical"))
    return triangles(s, s.number("max_lr", 0.005), s.count("stepsize", 1), s.number("decay"));
  if (is("constantThenLinearWarmup")) return hold_then_warm_up(s, constant(1));
  if (is("compositeCosine")) return hold_then_warm_up(s, cosine(s, "cosine_"));
  if (is("compositeCyclical")) {
    return hold_then_warm_up(
        s, triangles(s, s.number("cyclical_max_lr"), s.count("cyclical_step_size", 1),
                     s.number("cyclical_decay")));
  }
  OPREG_FAIL("argument '", s.name("policy"), "' names the unknown policy '", policy, "'",
             suggestion(policy, known));
}

// The schema cannot list `sub_policy_N_NAME`, so it accepts any name and leaves this check to us.
void warn_of_unknown_arguments(const OperatorContext& c) {
  for (const Argument& given : c.spec().args) {
    std::string_view name = given.name;
    if (c.schema().find_parameter(name)) continue;
    if (name.rfind(kPartPrefix, 0) == 0) name.remove_prefix(name.find('_', kPartPrefix.size()) + 1);
    if (c.schema().find_parameter(name)) continue;
    std::vector<std::string> known;
    for (const auto& each : c.schema()->parameters) known.push_back(each.fallback.name);
    warn(concat(
        {"LearningRate ignores the unknown argument '", given.name, "'", suggestion(name, known)}));
  }
}

struct Rate {
  double base;
  Schedule schedule;
};

Rate plan_learning_rate(PlanContext& c) {
  warn_of_unknown_arguments(c);
  c.expect_size(0, 1);
  c.set_output(0, DType::Float32, {});
  return {float_arg_in(c, "base_lr", kFinite), make_schedule({c, ""})};
}

void run_learning_rate(RunContext& c, const Rate& rate) {
  write_scalar(c.output(0), rate.base * rate.schedule(read_iter(c, 0)));
}

OPREG_OPERATOR(LearningRate)
    .doc("The learning rate at an iteration: `base_lr` times the factor that `policy` gives.")
    .input("iter", kIndices, "The iteration: one number.")
    .output("lr", "A float32 scalar.")
    .required_arg("base_lr", ArgType::Float, "Negative for the operators that add their step.")
    .required_arg("policy", ArgType::String,
                  "fixed, step, exp, inv, poly, alter, gate, slope, hill, linearWarmup, "
                  "constantWarmup, pieceWarmup, constantThenLinearWarmup, cyclical, cosine, "
                  "compositeCyclical, compositeCosine or composite.")
    .arg("gamma", 0.0, "step, exp: the factor of each step. inv, hill: the speed of the fall.")
    .arg("stepsize", 0, "step: iterations to a step. cyclical: half the period.")
    .arg("power", 0.0, "inv, hill, poly: the exponent.")
    .arg("max_iter", -1, "poly: where the factor reaches 0.")
    .arg("num_iter", 0, "gate, hill, linearWarmup, constantWarmup: the length of the first phase.")
    .arg("start_multiplier", 0.0, "hill, linearWarmup: the first factor.")
    .arg("end_multiplier", 0.0, "hill: the least factor after the peak.")
    .arg("multiplier", 0.5, "constantWarmup: the first factor.")
    .arg("multiplier_1", 1.0, "gate, slope: the first factor. For slope, 0 by default.")
    .arg("multiplier_2", 1.0, "gate, slope: the last factor. For slope, 0 by default.")
    .arg("num_iter_1", 0, "slope: where it starts.")
    .arg("num_iter_2", 0, "slope: where it ends.")
    .optional_arg("active_period", ArgType::Int, "alter: iterations with the factor 1.")
    .optional_arg("inactive_period", ArgType::Int, "alter: iterations with the factor 0.")
    .arg("active_first", 1, "alter: which comes first.")
    .arg("m1", 0.5, "pieceWarmup: the factor before `n1`.")
    .arg("n1", 0, "pieceWarmup: the first change.")
    .arg("m2", 0.5, "pieceWarmup: the factor before `n2`.")
    .arg("n2", 0, "pieceWarmup: the second change.")
    .arg("m3", 0.5, "pieceWarmup: the last factor.")
    .optional_arg("max_lr", ArgType::Float,
                  "cyclical: the peak rate (0.005). cosine: the first factor (0.5).")
    .arg("decay", 1.0, "cyclical: multiplies the height of each further peak.")
    .arg("min_lr", 0.1, "cosine: the factor at the end of a period.")
    .arg("period", 50, "cosine: the first period.")
    .arg("t_mult", 1.0, "cosine: multiplies each further period.")
    .arg("lr_shrink", 0.99, "cosine: multiplies the factors of each further period.")
    .arg("start_warmup_multiplier", 0.1,
         "constantThenLinearWarmup and the two built on it: the first factor.")
    .arg("constant_warmup_num_iter", 10000000, "The same three: how long it is held.")
    .arg("linear_warmup_num_iter", 10000000, "The same three: how long it then takes to reach 1.")
    .arg("cyclical_max_lr", 0.05, "compositeCyclical: `max_lr` after the warm-up.")
    .arg("cyclical_step_size", 1000000, "compositeCyclical: `stepsize` after the warm-up.")
    .arg("cyclical_decay", 1.0, "compositeCyclical: `decay` after the warm-up.")
    .arg("cosine_min_lr", 0.1, "compositeCosine: `min_lr` after the warm-up.")
    .arg("cosine_max_lr", 0.5, "compositeCosine: `max_lr` after the warm-up.")
    .arg("cosine_period", 50, "compositeCosine: `period` after the warm-up.")
    .arg("cosine_t_mult", 1.0, "compositeCosine: `t_mult` after the warm-up.")
    .arg("cosine_lr_shrink", 0.99, "compositeCosine: `lr_shrink` after the warm-up.")
    .optional_arg(
        "sub_policy_num_iters", ArgType::Ints,
        "composite: the length of each part. Part N has the arguments `sub_policy_N_NAME`.")
    .arg("lr_scale", 1.0, "As `sub_policy_N_lr_scale`: multiplies that part's factor.")
    .ignore_args({"*"})
    .plan(plan_learning_rate)
    .cpu(run_learning_rate)
    .zero_gradient();

}  // namespace
}  // namespace opreg::optimizers
