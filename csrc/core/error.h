// Errors and warnings. A message states the cause; the executor adds the operator and its blobs.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/dtype.h"

namespace opreg {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::string to_string(const std::vector<int64_t>& values);

// A reference to one printable part of a message: text, a number, or anything with a `to_string`.
// Erasing the type keeps the thousands of checks in the registry cheap to compile.
class Piece {
 public:
  Piece(const char* text) : value_(text), append_(append_text) {}
  template <class T, class = std::enable_if_t<!std::is_convertible_v<T, const char*>>>
  Piece(const T& value) : value_(&value), append_(append_value<T>) {}

  void append_to(std::string& out) const { append_(out, value_); }

 private:
  static void append_text(std::string& out, const void* text);
  static void append_number(std::string& out, int64_t number);
  static void append_number(std::string& out, uint64_t number);
  static void append_number(std::string& out, double number);

  template <class T>
  static void append_value(std::string& out, const void* erased) {
    const T& value = *static_cast<const T*>(erased);
    if constexpr (std::is_floating_point_v<T>) {
      append_number(out, static_cast<double>(value));
    } else if constexpr (std::is_integral_v<T>) {
      append_number(out, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>{value});
    } else if constexpr (std::is_same_v<T, DType>) {
      out += dtype_name(value);
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      out += value;
    } else {
      out += to_string(value);
    }
  }

  const void* value_;
  void (*append_)(std::string&, const void*);
};

std::string concat(std::initializer_list<Piece> pieces);
[[noreturn]] __attribute__((cold)) void fail(std::initializer_list<Piece> pieces);

#define OPREG_FAIL(...) ::opreg::fail({__VA_ARGS__})

// Always on. The parts of the message are evaluated only on failure.
#define OPREG_CHECK(condition, ...)                            \
  do {                                                         \
    if (OPREG_UNLIKELY(!(condition))) OPREG_FAIL(__VA_ARGS__); \
  } while (false)

// Arithmetic on sizes that come from arguments or data. These fail instead of overflowing.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);

// "; did you mean 'x'?" for the nearest candidate, or nothing if none is near.
std::string suggestion(std::string_view word, const std::vector<std::string>& candidates);

// Goes to standard error unless the host installs a handler, which may throw.
void warn(const std::string& message);
void set_warning_handler(void (*handler)(const std::string&));

}  // namespace opreg
