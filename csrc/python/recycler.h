// Keeps the memory of dropped gradients for the next step's. The system would take it back, and
// faulting it in again would take longer than the step.
#pragma once

#include <memory>

namespace opreg::python {

// Any thread may drop the block. No more blocks are kept than were once in use together.
std::shared_ptr<void> recycled_block(size_t bytes);

}  // namespace opreg::python
