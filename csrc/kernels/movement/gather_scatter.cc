#include "kernels/movement/gather_scatter.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/convert.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/random.h"
#include "core/tuning.h"
#include "kernels/movement/prefetch.h"

namespace opreg {
namespace {

constexpr int64_t kAhead = tuning::kGatherRowsAhead;

// The hardware follows a long row by itself once its start has been asked for.
OPREG_INLINE void prefetch_row(const char* row, int64_t bytes) {
  prefetch_bytes(row, std::min(bytes, 8 * tuning::kCacheLine));
}

using RowFunction = void (*)(void* to, const void* from, int64_t bytes);

void copy_bytes(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

template <int Bytes>
void copy_fixed(void* to, const void* from, int64_t) {
  std::memcpy(to, from, Bytes);
}

void copy_strings(void* to, const void* from, int64_t bytes) {
  std::copy_n(static_cast<const std::string*>(from), bytes / sizeof(std::string),
              static_cast<std::string*>(to));
}

template <RowFunction Copy>
void gather_run(char* slices, const char* table, int64_t bytes, Indices indices, int64_t first,
                int64_t last) {
  const bool scattered = bytes >= tuning::kCacheLine / 2;
  for (int64_t k = first; k < last; ++k, slices += bytes) {
    if (scattered && k + kAhead < last) prefetch_row(table + indices[k + kAhead] * bytes, bytes);
    Copy(slices, table + indices[k] * bytes, bytes);
  }
}

template <class T, ScatterMode Mode>
T combine(T a, T b) {
  if constexpr (kHalves.contains(dtype_of<T>)) {
    return from_float<T>(combine<float, Mode>(to_float(a), to_float(b)));
  } else if constexpr (Mode == ScatterMode::Max) {
    return b > a || b != b ? b : a;
  } else if constexpr (Mode == ScatterMode::Min) {
    return b < a || b != b ? b : a;
  } else {
    // Integers wrap around.
    using U =
        typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, Tag<T>>::type;
    return static_cast<T>(Mode == ScatterMode::Add ? U(a) + U(b) : U(a) * U(b));
  }
}

template <class T, ScatterMode Mode>
void combine_row(void* to, const void* from, int64_t bytes) {
  T* __restrict row = static_cast<T*>(to);
  const T* __restrict slice = static_cast<const T*>(from);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) row[i] = combine<T, Mode>(row[i], slice[i]);
}

RowFunction row_function(DType dtype, ScatterMode mode) {
  RowFunction function = dtype == DType::String ? copy_strings : copy_bytes;
  if (mode == ScatterMode::Assign) return function;
  visit_dtype<float, double, Float16, BFloat16, int32_t, int64_t>(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    function = mode == ScatterMode::Add        ? combine_row<T, ScatterMode::Add>
               : mode == ScatterMode::Multiply ? combine_row<T, ScatterMode::Multiply>
               : mode == ScatterMode::Max      ? combine_row<T, ScatterMode::Max>
                                               : combine_row<T, ScatterMode::Min>;
  });
  return function;
}

// A float32 total stops growing at 2^24 times its terms, so rows now and then move what they hold
// to a total in double.
class Carries {
 public:
  explicit Carries(int64_t width) : width_(width) {}

  // One pick in 256 is chosen, in no simple period. So a row's turn comes after about that many of
  // its own terms, with no need to count them.
  static bool is_due(uint64_t pick) { return pick * 0x9e3779b97f4a7c15 >> 56 == 0; }

  // A row's first few thousand terms lose little, and are added just as Caffe2 adds them.
  void take(float* row) {
    Carry& carry = carries_[row];
    if (++carry.turns < 16) return;
    carry.totals.resize(width_);
    for (double& total : carry.totals) total += std::exchange(*row++, 0);
  }

  void give_back() const {
    for (const auto& [row, carry] : carries_) {
      for (size_t i = 0; i < carry.totals.size(); ++i) {
        row[i] = static_cast<float>(carry.totals[i] + row[i]);
      }
    }
  }

 private:
  struct Carry {
    int64_t turns = 0;
    std::vector<double> totals;
  };

  int64_t width_;
  std::unordered_map<float*, Carry> carries_;
};

// Adds halves in float32, in a copy of only the rows that are picked, and rounds them once.
void add_halves(DType dtype, char* table, const char* slices, Indices indices, int64_t first,
                const RowSelection& s) {
  std::unordered_map<int64_t, int64_t> places(s.picks);
  const Scratch<int64_t> rows(s.picks), picks(s.picks);
  for (int64_t k = 0; k < s.picks; ++k) {
    picks[k] = places.try_emplace(indices[first + k], places.size()).first->second;
    rows[picks[k]] = indices[first + k];
  }
  const auto count = static_cast<int64_t>(places.size()), size = count * s.width;
  const Scratch<uint16_t> picked(size);
  const Scratch<float> sums(size), terms(s.picks * s.width);
  gather_rows(dtype, picked.data(), table, {rows.data(), count}, {1, s.rows, s.width, count});
  convert_elements(DType::Float32, sums.data(), dtype, picked.data(), size);
  convert_elements(DType::Float32, terms.data(), dtype, slices, s.picks * s.width);
  scatter_rows(DType::Float32, ScatterMode::Add, sums.data(), terms.data(), {picks.data(), s.picks},
               {1, count, s.width, s.picks});
  convert_elements(dtype, picked.data(), DType::Float32, sums.data(), size);
  scatter_rows(dtype, ScatterMode::Assign, table, picked.data(), {rows.data(), count},
               {1, s.rows, s.width, count});
}

}  // namespace

void gather_rows(DType dtype, void* slices, const void* tables, Indices indices,
                 const RowSelection& s) {
  if (s.width == 0) return;
  const int64_t bytes = s.width * element_size(dtype);
  const auto run = dtype == DType::String ? gather_run<copy_strings>
                   : bytes == 1           ? gather_run<copy_fixed<1>>
                   : bytes == 2           ? gather_run<copy_fixed<2>>
                   : bytes == 4           ? gather_run<copy_fixed<4>>
                   : bytes == 8           ? gather_run<copy_fixed<8>>
                                          : gather_run<copy_bytes>;
  parallel_for(s.blocks * s.picks, grain_for(s.width + 2), [&](int64_t begin, int64_t end) {
    for (int64_t block = begin / s.picks; begin < end; ++block) {
      const int64_t stop = std::min(end, (block + 1) * s.picks);
      const int64_t shift = s.separate ? 0 : block * s.picks;
      run(static_cast<char*>(slices) + begin * bytes,
          static_cast<const char*>(tables) + block * s.rows * bytes, bytes, indices, begin - shift,
          stop - shift);
      begin = stop;
    }
  });
}

void scatter_rows(DType dtype, ScatterMode mode, void* tables, const void* slices, Indices indices,
                  const RowSelection& s) {
  if (s.width == 0 || s.picks == 0) return;
  const int64_t bytes = s.width * element_size(dtype);
  if (mode == ScatterMode::Add && kHalves.contains(dtype)) {
    for (int64_t block = 0; block < s.blocks; ++block) {
      add_halves(dtype, static_cast<char*>(tables) + block * s.rows * bytes,
                 static_cast<const char*>(slices) + block * s.picks * bytes, indices,
                 s.separate ? block * s.picks : 0, s);
    }
    return;
  }
  const RowFunction apply = row_function(dtype, mode);
  const bool may_stall = mode == ScatterMode::Add && dtype == DType::Float32 && s.picks > 256;
  const bool scattered = bytes >= tuning::kCacheLine / 2;
  // Each row belongs to one of `owners` tasks, which keeps its updates in order.
  const auto scatter_block = [&](int64_t block, uint64_t owner, uint64_t owners) {
    char* table = static_cast<char*>(tables) + block * s.rows * bytes;
    const char* slice = static_cast<const char*>(slices) + block * s.picks * bytes;
    const int64_t first = s.separate ? block * s.picks : 0, last = first + s.picks;
    const auto mine = [&](int64_t row) {
      return owners == 1 || (mix_bits(row) >> 32) * owners >> 32 == owner;
    };
    Carries carries(s.width);
    for (int64_t k = first; k < last; ++k, slice += bytes) {
      if (scattered && k + kAhead < last && mine(indices[k + kAhead])) {
        prefetch_row(table + indices[k + kAhead] * bytes, bytes);
      }
      if (!mine(indices[k])) continue;
      char* row = table + indices[k] * bytes;
      apply(row, slice, bytes);
      if (may_stall && Carries::is_due(k)) carries.take(reinterpret_cast<float*>(row));
    }
    carries.give_back();
  };
  if (s.blocks == 1 && scattered) {
    const int64_t owners = task_count(s.picks, grain_for(s.width + tuning::kScatterMissCost));
    return parallel_tasks(owners, [&](int64_t owner) { scatter_block(0, owner, owners); });
  }
  parallel_for(s.blocks, grain_for(s.picks * (s.width + 2)), [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) scatter_block(block, 0, 1);
  });
}

void clear_elements(DType dtype, void* data, int64_t count) {
  if (dtype == DType::String) {
    std::fill_n(static_cast<std::string*>(data), count, std::string());
    return;
  }
  const size_t size = element_size(dtype);
  parallel_for(count, 4 * grain_for(1), [&](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(data) + begin * size, 0, (end - begin) * size);
  });
}

}  // namespace opreg
