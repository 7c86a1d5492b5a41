// Telling which rows of a table have changed, whoever changed them.
#pragma once

#include <cstdint>

namespace opreg::tables {

// A 64-bit hash of each row. A change within one 8-byte word always changes it.
void digest_rows(uint64_t* digests, const char* rows, int64_t count, int64_t row_bytes);

}  // namespace opreg::tables
