#include "core/error.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <numeric>

namespace opreg {
namespace {

void (*warning_handler)(const std::string&) = [](const std::string& message) {
  std::fprintf(stderr, "opreg: %s\n", message.c_str());
};

// How many letters must be added, dropped, changed or swapped with a neighbour, ignoring case.
size_t edit_distance(std::string_view a, std::string_view b) {
  const auto same = [&](size_t i, size_t j) {
    return std::tolower(static_cast<unsigned char>(a[i - 1])) ==
           std::tolower(static_cast<unsigned char>(b[j - 1]));
  };
  std::vector<size_t> row(b.size() + 1), above = row, two_above = row;
  std::iota(row.begin(), row.end(), size_t{0});
  for (size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j - 1] + !same(i, j), above[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j)) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string to_string(const std::vector<int64_t>& values) {
  constexpr size_t kShown = 32;
  std::string text = "[";
  for (size_t i = 0; i < std::min(values.size(), kShown); ++i) {
    text += concat({i ? ", " : "", values[i]});
  }
  return text + (values.size() > kShown ? ", ...]" : "]");
}

void Piece::append_text(std::string& out, const void* text) {
  out += static_cast<const char*>(text);
}

void Piece::append_number(std::string& out, int64_t number) { out += std::to_string(number); }

void Piece::append_number(std::string& out, uint64_t number) { out += std::to_string(number); }

void Piece::append_number(std::string& out, double number) {
  char text[32];
  std::snprintf(text, sizeof text, "%.7g", number);
  out += text;
}

std::string concat(std::initializer_list<Piece> pieces) {
  std::string text;
  for (const Piece& piece : pieces) piece.append_to(text);
  return text;
}

void fail(std::initializer_list<Piece> pieces) { throw Error(concat(pieces)); }

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum;
  OPREG_CHECK(!__builtin_add_overflow(a, b, &sum), "the size ", a, " + ", b, " is too large");
  return sum;
}

int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product;
  OPREG_CHECK(!__builtin_mul_overflow(a, b, &product), "the size ", a, " x ", b, " is too large");
  return product;
}

std::string suggestion(std::string_view word, const std::vector<std::string>& candidates) {
  constexpr size_t kLongestWord = 256;  // Bounds the quadratic comparison.
  if (word.size() > kLongestWord) return "";
  const std::string* nearest = nullptr;
  size_t least = (word.size() + 2) / 3 + 1;
  for (const std::string& candidate : candidates) {
    if (candidate.size() >= word.size() + least) continue;
    const size_t distance = edit_distance(word, candidate);
    if (distance < least && distance < word.size()) {
      least = distance;
      nearest = &candidate;
    }
  }
  return nearest ? concat({"; did you mean '", *nearest, "'?"}) : "";
}

void warn(const std::string& message) { warning_handler(message); }

void set_warning_handler(void (*handler)(const std::string&)) { warning_handler = handler; }

}  // namespace opreg
