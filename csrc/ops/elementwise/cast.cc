#include <cctype>
#include <cerrno>
#include <charconv>
#include <cstdlib>

#include "kernels/elementwise/function.h"
#include "ops/elementwise/program.h"

namespace opreg {
namespace {

template <class T>
void print(std::string* to, const Tensor& from) {
  const Scratch<T> values(from.size());
  convert_elements(dtype_of<T>, values.data(), from.dtype(), from.raw(), from.size());
  for (int64_t i = 0; i < from.size(); ++i) {
    char text[32];
    to[i].assign(text, std::to_chars(text, std::end(text), values[i]).ptr);
  }
}

// Says whether all of a string, up to its terminator at `last`, is one number.
template <class T>
bool read_number(const char* first, const char* last, T& value) {
#ifndef __cpp_lib_to_chars  // Where from_chars reads only integers, as on macOS.
  if constexpr (std::is_floating_point_v<T>) {
    char* end = nullptr;
    errno = 0;
    value = std::is_same_v<T, float> ? std::strtof(first, &end) : std::strtod(first, &end);
    const bool fits = errno == 0 || std::fpclassify(value) == FP_SUBNORMAL;
    return fits && end == last && end != first && !std::isspace(uint8_t(*first));
  } else
#endif
  {
    const std::from_chars_result result = std::from_chars(first, last, value);
    return result.ec == std::errc{} && result.ptr == last;
  }
}

template <class T>
void parse(RunContext& c) {
  const Tensor& from = c.input(0);
  const Scratch<T> values(from.size());
  for (int64_t i = 0; i < from.size(); ++i) {
    const std::string& text = from.data<std::string>()[i];
    const char *first = text.c_str() + (text[0] == '+'), *last = text.c_str() + text.size();
    OPREG_CHECK(read_number(first, last, values[i]), "element ", i, " of ", c.input_name(0),
                " cannot be read as ", c.output(0).dtype());
  }
  convert_elements(c.output(0).dtype(), c.output(0).raw(), dtype_of<T>, values.data(), from.size());
}

// Blocks whose values all fit skip the saturation that keeps the general conversion scalar.
void truncate_floats(int32_t* to, const float* from, int64_t count) {
  constexpr int64_t kBlock = 1024;
  parallel_for(count, grain_for(1), [=](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kBlock) {
      const int64_t last = std::min(end, at + kBlock);
      int misfits = 0;
      for (int64_t i = at; i < last; ++i) misfits += !(std::abs(from[i]) < 0x1p31f);
      if (misfits > 0) {
        convert_elements(DType::Int32, to + at, DType::Float32, from + at, last - at);
      } else {
        for (int64_t i = at; i < last; ++i) to[i] = static_cast<int32_t>(from[i]);
      }
    }
  });
}

void run_cast(RunContext& c) {
  const Tensor& from = c.input(0);
  Tensor& to = c.output(0);
  if (from.dtype() == DType::Float32 && to.dtype() == DType::Int32) {
    truncate_floats(to.data<int32_t>(), from.data<float>(), from.size());
  } else if ((from.dtype() == DType::String) == (to.dtype() == DType::String)) {
    // Compilers vectorize loads of bytes, but not of bools.
    const DType source = from.dtype() == DType::Bool ? DType::UInt8 : from.dtype();
    convert_elements(to.dtype(), to.raw(), source, from.raw(), from.size());
  } else if (to.dtype() == DType::String) {
    visit_dtype<float, double, int64_t, uint64_t>(widened(from.dtype()), [&](auto tag) {
      print<typename decltype(tag)::type>(to.data<std::string>(), from);
    });
  } else {
    visit_dtype<float, double, int64_t, uint64_t>(
        widened(to.dtype()), [&](auto tag) { parse<typename decltype(tag)::type>(c); });
  }
}

OPREG_OPERATOR(Cast)
    .doc(
        "Converts to another type. Floats round to nearest, or toward zero into integers; integers "
        "wrap; strings hold decimal numbers.")
    .input("X", kTensors, "A tensor of any shape.")
    .output("Y", "The converted elements.")
    .optional_arg("to", ArgType::Any, "A TensorProto.DataType or its name; float32 by default.")
    .optional_arg("from_type", ArgType::Any, "X's type, which Caffe2 needs for the gradient.")
    .allow_in_place("X", "Y")
    .plan(+[](PlanContext& c) {
      c.set_output(0, c.has_arg("to") ? c.dtype_arg("to") : DType::Float32, c.input(0).shape);
    })
    .cpu(run_cast);

OPREG_OPERATOR(Widen)
    .doc("Converts to a type in which a long sum can be kept: float32, unless X is float64.")
    .input("X", kPlain, "A tensor of any shape.")
    .output("Y", "The converted elements.")
    .allow_in_place("X", "Y")
    .plan(+[](PlanContext& c) {
      const TensorInfo& x = c.input(0);
      c.set_output(0, x.dtype == DType::Float64 ? x.dtype : DType::Float32, x.shape);
    })
    .cpu(run_cast)
    .gradient("CastLike", {"dY", "X"}, {"dX"});

OPREG_OPERATOR(CastLike)
    .doc("Casts to the type of another tensor.")
    .input("X", kTensors, "A tensor of any shape.")
    .input("like", kTensors, "Gives only its type.")
    .output("Y", "The converted elements.")
    .allow_in_place("X", "Y")
    .plan(+[](PlanContext& c) { c.set_output(0, c.input(1).dtype, c.input(0).shape); })
    .cpu(run_cast)
    .gradient("CastLike", {"dY", "X"}, {"dX"});

void run_float_to_half(RunContext& c, const bool& clip) {
  if (!clip) return run_cast(c);
  constexpr double kLargest = 65504;
  const void* x = c.input(0).raw();
  Map(on_floats<fn::Clip>, {{0, DType::Float32, c.input(0).shape()}}, {-kLargest, kLargest})
      .run(DType::Float16, c.output(0).raw(), &x);
}

OPREG_OPERATOR(FloatToHalf)
    .doc("Rounds float32 to float16.")
    .input("X", DType::Float32, "A tensor of any shape.")
    .output("Y", "The nearest float16 values.")
    .arg("clip", 0, "Whether values too large for float16 give its largest, and not infinity.")
    .plan(+[](PlanContext& c) {
      c.set_output(0, DType::Float16, c.input(0).shape);
      return c.bool_arg("clip");
    })
    .cpu(run_float_to_half)
    .gradient("HalfToFloat", {"dY"}, {"dX"});

OPREG_OPERATOR(HalfToFloat)
    .doc("Widens float16 to float32.")
    .input("X", DType::Float16, "A tensor of any shape.")
    .output("Y", "The same values.")
    .plan(+[](PlanContext& c) { c.set_output(0, DType::Float32, c.input(0).shape); })
    .cpu(run_cast)
    .gradient("FloatToHalf", {"dY"}, {"dX"});

}  // namespace
}  // namespace opreg
