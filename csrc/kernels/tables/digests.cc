#include "kernels/tables/digests.h"

#include <cstring>

#include "core/parallel.h"
#include "core/random.h"

namespace opreg::tables {

void digest_rows(uint64_t* digests, const char* rows, int64_t count, int64_t row_bytes) {
  parallel_for(count, grain_for(row_bytes / 2), [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const char* row = rows + r * row_bytes;
      uint64_t sum = 0, word;
      int64_t at = 0;
      for (; at + 8 <= row_bytes; at += 8) {
        std::memcpy(&word, row + at, 8);
        sum += RandomStream{word}.bits(at);
      }
      for (word = 0; at < row_bytes; ++at) word = word << 8 | static_cast<uint8_t>(row[at]);
      digests[r] = sum + RandomStream{word}.bits(at);
    }
  });
}

}  // namespace opreg::tables
