// For a host that knows when a job is over. Kernels need only memory.h.
#pragma once

namespace opreg {

// Frees the blocks that this thread keeps for its next `Scratch`.
void release_scratch();

}  // namespace opreg
