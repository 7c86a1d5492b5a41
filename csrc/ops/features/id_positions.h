// Where each of a fixed list of ids is in it.
#pragma once

#include "core/operator.h"

namespace opreg {

class IdPositions {
 public:
  // Of an id that is repeated, the last position counts.
  explicit IdPositions(Indices ids) {
    while (mask_ < 4 * static_cast<uint64_t>(ids.size)) mask_ += mask_ + 1;
    slots_.resize(mask_ + 1);
    for (int64_t k = 0; k < ids.size; ++k) slots_[slot_of(ids[k])] = {ids[k], k};
  }

  // -1 if it is not there.
  int64_t operator[](int64_t id) const { return slots_[slot_of(id)].position; }

 private:
  struct Slot {
    int64_t id = 0, position = -1;
  };

  uint64_t slot_of(int64_t id) const {
    uint64_t at = mix_bits(id) & mask_;
    while (slots_[at].id != id && slots_[at].position >= 0) at = (at + 1) & mask_;
    return at;
  }

  uint64_t mask_ = 1;
  std::vector<Slot> slots_;
};

}  // namespace opreg
