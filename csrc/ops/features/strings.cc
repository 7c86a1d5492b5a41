// Testing and cutting strings, which are taken as bytes.
#include "core/operator.h"

namespace opreg {
namespace {

enum class End { Front, Back, Whole };

template <End Which>
std::string_view part_of(std::string_view text, size_t length) {
  if (Which == End::Whole || length >= text.size()) return text;
  return text.substr(Which == End::Back ? text.size() - length : 0, length);
}

size_t plan_cut(PlanContext& c) {
  c.set_output(0, c.input(0));
  return c.int_arg("length", 0);
}

template <End Which>
void run_cut(RunContext& c, const size_t& length) {
  const std::string* texts = c.input<std::string>(0);
  std::string* parts = c.output<std::string>(0);
  for (int64_t i = 0; i < c.input(0).size(); ++i) parts[i] = part_of<Which>(texts[i], length);
}

void cuts(Schema& schema) {
  schema.input("strings", DType::String, "In any shape.")
      .output("parts", "Of the same shape.")
      .arg("length", 3, "The most bytes to keep. It may cut through a UTF-8 character.")
      .plan(plan_cut)
      .not_differentiable();
}

OPREG_OPERATOR(StringPrefix).doc("The start of each string.").with(cuts).cpu(run_cut<End::Front>);
OPREG_OPERATOR(StringSuffix).doc("The end of each string.").with(cuts).cpu(run_cut<End::Back>);

std::string plan_match(PlanContext& c) {
  c.set_output(0, DType::Bool, c.input(0).shape);
  return c.string_arg(c.schema()->parameters[0].fallback.name);
}

template <End Which>
void run_match(RunContext& c, const std::string& wanted) {
  const std::string* texts = c.input<std::string>(0);
  std::transform(texts, texts + c.input(0).size(), c.output<bool>(0), [&](const std::string& text) {
    return part_of<Which>(text, wanted.size()) == wanted;
  });
}

void declare_match(const char* name, const char* verb, const char* argument, Kernel run) {
  declare(name)
      .doc(concat({"Whether each string ", verb, " `", argument, "`."}))
      .input("strings", DType::String, "In any shape.")
      .output("matches", "Booleans of the same shape.")
      .arg(argument, "", "The bytes to look for.")
      .plan(plan_match)
      .cpu(run)
      .zero_gradient();
}

OPREG_DECLARATIONS {
  declare_match("StringStartsWith", "starts with", "prefix", run_match<End::Front>);
  declare_match("StringEndsWith", "ends with", "suffix", run_match<End::Back>);
  declare_match("StringEquals", "is", "text", run_match<End::Whole>);
}

}  // namespace
}  // namespace opreg
