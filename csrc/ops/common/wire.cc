#include "ops/common/wire.h"

#include "core/error.h"

namespace opreg::wire {
namespace {

enum Type { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

uint64_t take_varint(std::string_view& rest, const char* what) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 127u} << shift;
    if (byte < 128) return value;
  }
  OPREG_FAIL(what, " is not a serialized message: a number does not end");
}

void put_varint(std::string& message, uint64_t value) {
  for (; value >= 128; value >>= 7) message += static_cast<char>(value | 128);
  message += static_cast<char>(value);
}

}  // namespace

std::vector<Field> fields(std::string_view message, const char* what) {
  std::vector<Field> found;
  while (!message.empty()) {
    const uint64_t tag = take_varint(message, what), type = tag % 8;
    if (type == kVarint) {
      found.push_back({tag / 8, static_cast<int64_t>(take_varint(message, what)), {}});
      continue;
    }
    OPREG_CHECK(type == kDelimited || type == kFixed32 || type == kFixed64, what,
                " is not a serialized message: a field has the wire type ", type);
    const uint64_t size = type == kDelimited ? take_varint(message, what)
                          : type == kFixed32 ? 4
                                             : 8;
    OPREG_CHECK(size <= message.size(), what, " is not a serialized message: a field is cut short");
    found.push_back({tag / 8, 0, message.substr(0, size)});
    message.remove_prefix(size);
  }
  return found;
}

Ints integers(const std::vector<Field>& message, uint64_t number, const char* what) {
  Ints values;
  for (Field field : message) {
    if (field.number != number) continue;
    if (!field.bytes.data()) values.push_back(field.integer);
    while (!field.bytes.empty()) values.push_back(take_varint(field.bytes, what));
  }
  return values;
}

int64_t integer(const std::vector<Field>& message, uint64_t number) {
  int64_t value = 0;
  for (const Field& field : message) value = field.number == number ? field.integer : value;
  return value;
}

void put_integer(std::string& message, uint64_t number, int64_t value) {
  put_varint(message, number * 8 + kVarint);
  put_varint(message, value);
}

void put_bytes(std::string& message, uint64_t number, std::string_view bytes) {
  put_varint(message, number * 8 + kDelimited);
  put_varint(message, bytes.size());
  message += bytes;
}

}  // namespace opreg::wire
