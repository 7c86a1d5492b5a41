// What a created operator keeps from run to run, whatever shapes its inputs take.
#pragma once

#include "core/context.h"

namespace opreg {

std::shared_ptr<void>& run_state_slot(RunContext& c);

// Value-initialised at the first run. An operator has one, and no checkpoint holds it.
template <class State>
State& run_state(RunContext& c) {
  std::shared_ptr<void>& slot = run_state_slot(c);
  if (!slot) slot = std::make_shared<State>();
  return *static_cast<State*>(slot.get());
}

}  // namespace opreg
