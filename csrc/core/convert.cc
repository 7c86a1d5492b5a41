#include "core/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.h"
#include "core/half_kernels.h"
#include "core/parallel.h"

namespace opreg {
namespace {

template <class T>
constexpr bool is_half = kHalves.contains(dtype_of<T>);

// Rounds to odd, after which rounding to a half type gives what rounding directly would.
float to_odd_float(double x) {
  const auto nearest = static_cast<float>(x);
  if (nearest == x || !std::isfinite(nearest)) return nearest;
  const uint32_t toward_zero = bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(x));
  return bit_cast<float>(toward_zero | 1u);
}

template <class To>
To to_integer(double x) {
  if (std::is_same_v<To, uint64_t> && x >= 0x1p63) {
    return x < 0x1p64 ? static_cast<To>(x) : std::numeric_limits<To>::max();
  }
  if (std::abs(x) < 0x1p63) return static_cast<To>(static_cast<int64_t>(x));
  return static_cast<To>(x != x ? 0 : x > 0 ? INT64_MAX : INT64_MIN);
}

template <class To, class From>
To convert_one(From x) {
  if constexpr (is_half<From>) {
    return convert_one<To>(to_float(x));
  } else if constexpr (is_half<To>) {
    return from_float<To>(to_odd_float(static_cast<double>(x)));
  } else if constexpr (std::is_floating_point_v<From> && kIntegers.contains(dtype_of<To>)) {
    return to_integer<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

template <class To, class From>
void convert_run(To* to, const From* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert_one<To>(from[i]);
}

void convert_run(float* to, const Float16* from, int64_t count) {
  simd<HalfKernels>().widen_float16(to, from, count);
}

void convert_run(float* to, const BFloat16* from, int64_t count) {
  simd<HalfKernels>().widen_bfloat16(to, from, count);
}

void convert_run(Float16* to, const float* from, int64_t count) {
  simd<HalfKernels>().narrow_float16(to, from, count);
}

void convert_run(BFloat16* to, const float* from, int64_t count) {
  simd<HalfKernels>().narrow_bfloat16(to, from, count);
}

template <class To, class From>
void convert_range(void* to, const void* from, int64_t begin, int64_t end) {
  convert_run(static_cast<To*>(to) + begin, static_cast<const From*>(from) + begin, end - begin);
}

}  // namespace

void copy_elements(DType dtype, void* to, const void* from, int64_t count) {
  if (to == from) return;
  if (dtype == DType::String) {
    std::copy_n(static_cast<const std::string*>(from), count, static_cast<std::string*>(to));
    return;
  }
  constexpr int64_t kGrainBytes = 128 << 10;
  parallel_for(count * element_size(dtype), kGrainBytes, [=](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                end - begin);
  });
}

void convert_elements(DType to_type, void* to, DType from_type, const void* from, int64_t count) {
  if (to_type == from_type) return copy_elements(to_type, to, from, count);
  void (*convert)(void*, const void*, int64_t, int64_t) = nullptr;
  visit_plain_dtype(to_type, [&](auto to_tag) {
    visit_plain_dtype(from_type, [&](auto from_tag) {
      convert = convert_range<typename decltype(to_tag)::type, typename decltype(from_tag)::type>;
    });
  });
  OPREG_CHECK(convert, "cannot convert ", from_type, " to ", to_type);
  parallel_for(count, grain_for(1),
               [=](int64_t begin, int64_t end) { convert(to, from, begin, end); });
}

DType widened(DType dtype) {
  if (kHalves.contains(dtype)) return DType::Float32;
  const bool narrow = (kIntegers | DType::Bool).contains(dtype) && dtype != DType::UInt64;
  return narrow ? DType::Int64 : dtype;
}

}  // namespace opreg
