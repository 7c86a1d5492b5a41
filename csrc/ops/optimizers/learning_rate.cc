#include <functional>
#include <sstream>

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

  double not_negative(std::string_view key) const {
    const double value = number(key);
    OPREG_CHECK(value >= 0, "argument '", name(key), "' must not be negative, got ", value);
    return value;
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
  const double gamma = s.not_negative("gamma"), power = s.number("power");
  return [=](int64_t i) { return std::max(std::pow(1 + gamma * i, -power), floor); };
}

Schedule polynomial(const Settings& s) {
  const double length = s.count("max_iter", 1), power = s.not_negative("power");
  return [=](int64_t i) { return std::pow(std::max(1 - i / length, 0.0), power); };
}

Schedule alternate(const Settings& s) {
  const int64_t on = s.count("active_period"), off = s.count("inactive_period", on == 0);
  const bool on_first = s.number("active_first") != 0;
  return [=](int64_t i) { return on_first ? i % (on + off) < on : i % (on + off) >= off; };
}

Schedule slope(const Settings& s) {
  const int64_t start = s.count("num_iter_1"), end = s.count("num_iter_2", start + 1);
  const double from = s.number("multiplier_1", 0), to = s.number("multiplier_2", 0);
  return followed_by(constant(from), start, [=](int64_t i) {
    return i < end - start ? from + (to - from) * i / (end - start) : to;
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
    // Periods that shrink add up to a limit, where the last one has just ended.
    if (growth < 1 && i >= first / (1 - growth)) return shrink < 1 ? 0 : low;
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

Schedule gate(const Settings& s) {
  return switch_at(s.count("num_iter"), constant(s.number("multiplier_1")),
                   constant(s.number("multiplier_2")));
}

Schedule constant_warm_up(const Settings& s) {
  return switch_at(s.count("num_iter"), constant(s.number("multiplier")), constant(1));
}

Schedule linear_warm_up(const Settings& s, Schedule next) {
  return warm_up(s.number("start_multiplier"), s.count("num_iter"), std::move(next));
}

Schedule three_pieces(const Settings& s) {
  return switch_at(s.count("n1"), constant(s.number("m1")),
                   switch_at(s.count("n2"), constant(s.number("m2")), constant(s.number("m3"))));
}

Schedule cyclical(const Settings& s) {
  return triangles(s, s.number("max_lr", 0.005), s.count("stepsize", 1), s.number("decay"));
}

Schedule warm_cyclical(const Settings& s) {
  return hold_then_warm_up(
      s, triangles(s, s.number("cyclical_max_lr"), s.count("cyclical_step_size", 1),
                   s.number("cyclical_decay")));
}

struct Policy {
  const char* name;
  const char* arguments;  // Those that it reads. A final `*` stands for any ending.
  Schedule (*make)(const Settings&);
};

#define OPREG_HOLD "start_warmup_multiplier constant_warmup_num_iter linear_warmup_num_iter"
constexpr Policy kPolicies[] = {
    {"fixed", "", [](const Settings&) { return constant(1); }},
    {"step", "gamma stepsize",
     [](auto& s) { return step(s.number("gamma"), s.count("stepsize", 1)); }},
    {"exp", "gamma", [](auto& s) { return step(s.number("gamma"), 1); }},
    {"inv", "gamma power", [](auto& s) { return inverse(s, 0); }},
    {"poly", "max_iter power", polynomial},
    {"alter", "active_period inactive_period active_first", alternate},
    {"gate", "num_iter multiplier_1 multiplier_2", gate},
    {"slope", "num_iter_1 num_iter_2 multiplier_1 multiplier_2", slope},
    {"constantWarmup", "num_iter multiplier", constant_warm_up},
    {"linearWarmup", "num_iter start_multiplier",
     [](auto& s) { return linear_warm_up(s, constant(1)); }},
    {"pieceWarmup", "n1 n2 m1 m2 m3", three_pieces},
    {"hill", "num_iter start_multiplier gamma power end_multiplier",
     [](auto& s) { return linear_warm_up(s, inverse(s, s.number("end_multiplier"))); }},
    {"cyclical", "max_lr stepsize decay", cyclical},
    {"cosine", "min_lr max_lr period t_mult lr_shrink", [](auto& s) { return cosine(s, ""); }},
    {"constantThenLinearWarmup", OPREG_HOLD,
     [](auto& s) { return hold_then_warm_up(s, constant(1)); }},
    {"compositeCyclical", OPREG_HOLD " cyclical_max_lr cyclical_step_size cyclical_decay",
     warm_cyclical},
    {"compositeCosine",
     OPREG_HOLD " cosine_min_lr cosine_max_lr cosine_period cosine_t_mult cosine_lr_shrink",
     [](auto& s) { return hold_then_warm_up(s, cosine(s, "cosine_")); }},
    {"composite", "sub_policy_num_iters sub_policy_*", composite},
};
#undef OPREG_HOLD

const Policy& policy_of(const Settings& s) {
  const std::string& name = s.text("policy");
  std::vector<std::string> known;
  for (const Policy& policy : kPolicies) {
    if (known.emplace_back(policy.name) == name) return policy;
  }
  OPREG_FAIL("argument '", s.name("policy"), "' names the unknown policy '", name, "'",
             suggestion(name, known));
}

Schedule make_schedule(const Settings& s) { return policy_of(s).make(s); }

void list_arguments(const Settings& s, std::vector<std::string>& names) {
  const Policy& policy = policy_of(s);
  names.push_back(s.name("policy"));
  names.push_back(s.name(s.is_part() ? "lr_scale" : "base_lr"));
  std::istringstream words(policy.arguments);
  for (std::string word; words >> word;) names.push_back(s.name(word));
  if (policy.make != composite) return;
  for (size_t i = 0; i < s.part_lengths().size(); ++i) list_arguments(s.part(i), names);
}

// The schema cannot list `sub_policy_N_NAME`, so it accepts any name and leaves this check to us.
// Caffe2 took arguments that it did not read, and old nets have them, so they are not refused.
void warn_of_unread_arguments(const OperatorContext& c) {
  std::vector<std::string> read;
  list_arguments({c, ""}, read);
  for (const Argument& given : c.spec().args) {
    if (std::find(read.begin(), read.end(), given.name) != read.end()) continue;
    warn(concat({"LearningRate with the policy '", c.string_arg("policy"),
                 "' ignores the argument '", given.name, "'", suggestion(given.name, read)}));
  }
}

struct Rate {
  double base;
  Schedule schedule;
};

Rate plan_learning_rate(PlanContext& c) {
  c.expect_size(0, 1);
  c.set_output(0, DType::Float32, {});
  Rate rate{float_arg_in(c, "base_lr", kFinite), make_schedule({c, ""})};
  warn_of_unread_arguments(c);
  return rate;
}

void run_learning_rate(RunContext& c, const Rate& rate) {
  const int64_t i = read_iter(c, 0);
  const double value = rate.base * rate.schedule(i);
  OPREG_CHECK(std::abs(value) <= std::numeric_limits<float>::max(), "the policy '",
              c.string_arg("policy"), "' gives no finite rate at iteration ", i);
  write_scalar(c.output(0), value);
}

// The trait `policy:NAME` lists the arguments that the policy reads.
void list_policies(Schema& schema) {
  for (const Policy& policy : kPolicies) {
    schema.trait({concat({"policy:", policy.name}).c_str()}, policy.arguments);
  }
}

constexpr const char* kDoc =
    R"(The learning rate at iteration i: `base_lr` times the factor that `policy` gives.

    fixed           1
    step, exp       gamma^⌊i / stepsize⌋, and gamma^i
    inv             (1 + gamma i)^-power
    poly            (1 - i / max_iter)^power, and 0 from max_iter on
    alter           1 for active_period steps and 0 for inactive_period, in turn
    gate            multiplier_1 before num_iter, then multiplier_2
    slope           a line from multiplier_1 at num_iter_1 to multiplier_2 at num_iter_2
    constantWarmup  multiplier before num_iter, then 1
    linearWarmup    a line from start_multiplier to 1 at num_iter
    pieceWarmup     m1 before n1, m2 before n2, then m3
    hill            linearWarmup, then inv down to end_multiplier
    cyclical        triangles from base_lr to max_lr, 2 stepsize wide, each decay times as high
                    as the last
    cosine          half a cosine from max_lr to min_lr in each period; the next is t_mult times
                    as long and lr_shrink times as high
    constantThenLinearWarmup
                    start_warmup_multiplier for constant_warmup_num_iter steps, then a line to 1
                    over linear_warmup_num_iter
    compositeCyclical, compositeCosine
                    that warm-up, then cyclical or cosine, whose arguments get that prefix
    composite       policies in turn, for sub_policy_num_iters steps each; part N takes
                    sub_policy_N_policy, sub_policy_N_lr_scale and so on)";

OPREG_OPERATOR(LearningRate)
    .doc(kDoc)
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
    .arg("max_iter", -1, "poly: where the factor reaches 0, and stays.")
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
    .with(list_policies)
    .plan(plan_learning_rate)
    .cpu(run_learning_rate)
    .zero_gradient();

}  // namespace
}  // namespace opreg::optimizers
