// Checks one use of an operator against its schema.
#pragma once

#include "core/schema.h"

namespace opreg {

// Checks the numbers of blobs and the arguments, and converts arguments to their declared types.
// Returns a warning for each argument that the schema does not know.
std::vector<std::string> validate_spec(const Schema& schema, OperatorSpec& spec);

// Checks the inputs' types, then runs the schema's plan.
std::shared_ptr<void> make_plan(PlanContext& c);

// Whether the schema lets output `j` share input `i`'s buffer, and if so whether it must.
const Schema::InPlace* find_in_place(const OperatorContext& c, int i, int j);

}  // namespace opreg
