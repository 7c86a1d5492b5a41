// Protobuf's wire format, for the few arguments and saved objects that are serialized messages.
#pragma once

#include <string_view>

#include "core/shape.h"

namespace opreg::wire {

struct Field {
  uint64_t number;
  int64_t integer;         // 0 unless it is a varint.
  std::string_view bytes;  // Within the message. Null for a varint.
};

// These fail on a damaged message, which the error calls `what`.
std::vector<Field> fields(std::string_view message, const char* what);
// The values of a repeated field, packed or not.
Ints integers(const std::vector<Field>& message, uint64_t number, const char* what);
// The value of a single field, or 0.
int64_t integer(const std::vector<Field>& message, uint64_t number);

void put_integer(std::string& message, uint64_t number, int64_t value);
void put_bytes(std::string& message, uint64_t number, std::string_view bytes);

}  // namespace opreg::wire
