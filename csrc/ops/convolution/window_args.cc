#include "ops/convolution/window_args.h"

#include "core/operator.h"

namespace opreg {
namespace {

// Keeps every position in a window, a product of two arguments, far from overflow.
constexpr int64_t kMostArg = int64_t{1} << 30;

enum class Padding { Explicit, Valid, SameUpper, SameLower, LegacySame, LegacyPooling };

void declare_per_axis(Schema& schema, const std::string& name, const std::string& doc) {
  schema.optional_arg(name, ArgType::Int, doc)
      .optional_arg(name + "s", ArgType::Ints, "`" + name + "` for each spatial axis.")
      .optional_arg(name + "_h", ArgType::Int, "`" + name + "` for the height of a 2-D image.")
      .optional_arg(name + "_w", ArgType::Int, "`" + name + "` for the width of a 2-D image.");
}

// As in Caffe2, the list beats the single value, which beats the 2-D names.
Ints read_per_axis(const OperatorContext& c, const std::string& name,
                   std::initializer_list<const char*> suffixes, int rank, Ints values,
                   int64_t least) {
  const std::string plural = name + "s";
  if (const Ints& list = c.ints_arg(plural); !list.empty()) {
    OPREG_CHECK(list.size() == values.size(), "argument '", plural, "' needs ", values.size(),
                " values for a ", rank, "-D image, but is ", list);
    for (const int64_t value : list) {
      OPREG_CHECK(value >= least && value <= kMostArg, "argument '", plural,
                  "' must have values from ", least, " to ", kMostArg, ", but is ", list);
    }
    return list;
  }
  if (c.has_arg(name)) return Ints(values.size(), c.int_arg(name, least, kMostArg));
  int i = 0;
  for (const char* suffix : suffixes) {
    if (const std::string one = name + suffix; c.has_arg(one)) {
      OPREG_CHECK(rank == 2, "argument '", one, "' is for 2-D images; give '", plural, "' for a ",
                  rank, "-D one");
      values[i] = c.int_arg(one, least, kMostArg);
    }
    ++i;
  }
  return values;
}

Shape read_per_axis(const OperatorContext& c, const std::string& name, const Shape& fallback,
                    int64_t least) {
  return read_per_axis(c, name, {"_h", "_w"}, fallback.rank(), fallback.to_vector(), least);
}

// False for an operator that does not declare it.
bool flag(const OperatorContext& c, std::string_view name) {
  return c.schema().find_parameter(name) && c.bool_arg(name);
}

Padding read_padding(const OperatorContext& c) {
  constexpr Padding kLegacy[] = {Padding::Explicit, Padding::Valid, Padding::LegacySame,
                                 Padding::LegacyPooling};
  const Padding legacy = kLegacy[c.int_arg("legacy_pad", 0, 3)];
  const auto automatic = static_cast<Padding>(
      c.choice_arg("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
  OPREG_CHECK(legacy == Padding::Explicit || automatic == Padding::Explicit,
              "give argument 'auto_pad' or 'legacy_pad', not both");
  return automatic == Padding::Explicit ? legacy : automatic;
}

Shape read_kernel(const OperatorContext& c, const NdWindow& window, const Shape* filter) {
  if (!filter) {
    const Shape kernel = read_per_axis(c, "kernel", Shape::filled(window.rank(), 0), 1);
    OPREG_CHECK(std::count(kernel.begin(), kernel.end(), 0) == 0,
                "the window needs a size: give argument 'kernel' or 'kernels'");
    return kernel;
  }
  OPREG_CHECK(filter->rank() == window.rank() + 2, "the filter must have rank ", window.rank() + 2,
              " like the image, but has shape ", *filter);
  const Shape kernel = spatial_dims(*filter, window.inner.channels_last);
  for (const int64_t size : kernel) {
    OPREG_CHECK(size >= 1 && size <= kMostArg,
                "the kernel of the filter must have sizes from 1 to ", kMostArg, ", but is ",
                kernel);
  }
  const Shape stated = read_per_axis(c, "kernel", kernel, 1);
  OPREG_CHECK(stated == kernel, "the arguments give a kernel of ", stated, ", but the filter ",
              *filter, " has one of ", kernel, " in order ", c.string_arg("order"));
  return kernel;
}

// All but the sizes of the input and the output.
NdWindow read_window(const OperatorContext& c, const Shape& image, const Shape* filter) {
  const int rank = image.rank() - 2;
  OPREG_CHECK(
      rank >= 1,
      "the image must have rank 3 or more (batch, channels and spatial dimensions), but has shape ",
      image);
  NdWindow window;
  window.inner.rank = std::min(rank, kWindowAxes);
  window.outer.resize(rank - window.inner.rank);
  window.inner.channels_last = is_channels_last(c);
  window.inner.batch = image[0];
  window.inner.channels = window.inner.channels_last ? image.back() : image[1];

  const bool global = flag(c, "global_pooling");
  const Shape kernel =
      global ? spatial_dims(image, window.inner.channels_last) : read_kernel(c, window, filter);
  const Shape stride = read_per_axis(c, "stride", Shape::filled(rank, 1), 1);
  const Shape dilation = read_per_axis(c, "dilation", Shape::filled(rank, 1), 1);
  const Ints pads = read_per_axis(c, "pad", {"_t", "_l", "_b", "_r"}, rank, Ints(2 * rank), 0);
  const Padding padding = read_padding(c);
  const bool padded = std::count(pads.begin(), pads.end(), 0) < 2 * rank;
  OPREG_CHECK(!padded || padding == Padding::Explicit || padding == Padding::LegacyPooling,
              "'auto_pad' or 'legacy_pad' chooses the padding, so the pads must be 0, but are ",
              pads);
  OPREG_CHECK(!global || (!padded && dilation == Shape::filled(rank, 1)),
              "global_pooling takes no pad or dilation, but got pads ", pads, " and dilations ",
              dilation);
  int64_t taps = 1;
  for (int i = 0; i < rank; ++i) {
    OPREG_CHECK(kernel[i] > 0, "global_pooling needs at least one pixel, but the image is ", image);
    taps = checked_mul(taps, kernel[i]);
    window.axis(i) = {0, 0, kernel[i], stride[i], dilation[i], pads[i], pads[rank + i]};
  }
  return window;
}

int64_t divide_up(int64_t a, int64_t b) { return a > 0 ? (a + b - 1) / b : a / b; }

void split_padding(WindowAxis& a, int64_t total, bool more_at_end) {
  a.pad_begin = more_at_end ? total / 2 : total - total / 2;
  a.pad_end = total - a.pad_begin;
}

// Sets `output`, and the pads where they are automatic. False if not even one window fits.
bool fit(WindowAxis& a, Padding padding, bool ceil_mode, bool cover_all) {
  if (padding == Padding::SameUpper || padding == Padding::SameLower ||
      padding == Padding::LegacySame) {
    a.output = divide_up(a.input, a.stride);
    const int64_t total = (a.output - 1) * a.stride + a.span() - a.input;
    // Where the windows leave input over, Caffe2 centres them with negative pads.
    split_padding(a, padding == Padding::LegacySame ? total : std::max<int64_t>(total, 0),
                  padding != Padding::SameLower);
    return true;
  }
  if (padding == Padding::LegacyPooling) a.pad_end = a.pad_begin;
  const int64_t room = a.pad_begin + a.input + a.pad_end - a.span();
  if (!ceil_mode && !cover_all && padding != Padding::LegacyPooling) {
    a.output = room / a.stride + 1;
    return room >= 0;
  }
  a.output = divide_up(room, a.stride) + 1;
  const bool last_misses = a.position(a.output - 1) >= a.input;
  if (padding == Padding::LegacyPooling) {
    a.output -= last_misses && a.pad_begin > 0;
    a.pad_end += a.stride * (a.output - 1 - room / a.stride);
  } else if (!cover_all) {
    a.output -= last_misses;
  }
  return a.output > 0 && a.input > 0;
}

Shape sizes(const NdWindow& window, int64_t WindowAxis::* field) {
  Shape result;
  for (int i = 0; i < window.rank(); ++i) result.push_back(window.axis(i).*field);
  return result;
}

}  // namespace

void order_arg(Schema& schema) {
  schema.arg("order", "NCHW", "Where the channels are: `NCHW` or `NHWC`, whatever the rank.");
}

void window_args(Schema& schema) {
  declare_per_axis(schema, "kernel", "Size of the window. A filter implies it.");
  declare_per_axis(schema, "stride", "Step between windows; 1 if left out.");
  declare_per_axis(schema, "dilation", "Step between the taps of a window; 1 if left out.");
  schema.optional_arg("pad", ArgType::Int, "Padding on every side; 0 if left out.")
      .optional_arg("pads", ArgType::Ints, "Padding before each spatial axis, then after each.")
      .optional_arg("pad_t", ArgType::Int, "Padding above a 2-D image.")
      .optional_arg("pad_l", ArgType::Int, "Padding left of a 2-D image.")
      .optional_arg("pad_b", ArgType::Int, "Padding below a 2-D image.")
      .optional_arg("pad_r", ArgType::Int, "Padding right of a 2-D image.")
      .arg("auto_pad", "NOTSET",
           "`SAME_UPPER` and `SAME_LOWER` pad to give ceil(size / stride) windows, with an odd "
           "pixel after or before the image. `VALID` does not pad.")
      .arg("legacy_pad", 0, "1 is `VALID`, 2 is `SAME`, and 3 rounds up as Caffe's pooling did.")
      .with(order_arg);
}

void pooling_window_args(Schema& schema) {
  schema.with(window_args)
      .arg("global_pooling", 0, "Use one window, the size of the image.")
      .arg("ceil_mode", 0, "Keep a last, partial window unless it starts past the image.")
      .arg("cover_all", 0, "Keep a last, partial window wherever it starts.");
}

void transposed_window_args(Schema& schema) {
  schema.with(window_args);
  declare_per_axis(schema, "adj", "Extra pixels at the end of the result; 0 if left out.");
  schema.optional_arg("output_shape", ArgType::Ints,
                      "Spatial size of the result. Without explicit pads, it decides them.");
}

bool is_channels_last(const OperatorContext& c) {
  const std::string& order = c.string_arg("order");
  if (order == "nchw" || order == "nhwc") return order == "nhwc";
  return c.choice_arg("order", {"NCHW", "NHWC"}) == 1;
}

Shape spatial_dims(const Shape& shape, bool channels_last) {
  return channels_last ? shape.slice(1, shape.rank() - 1) : shape.from(2);
}

Shape image_shape(int64_t batch, int64_t channels, const Shape& spatial, bool channels_last) {
  return channels_last ? Shape{batch} + spatial + Shape{channels}
                       : Shape{batch, channels} + spatial;
}

Shape input_shape(const NdWindow& window, int64_t channels) {
  return image_shape(window.inner.batch, channels, sizes(window, &WindowAxis::input),
                     window.inner.channels_last);
}

Shape output_shape(const NdWindow& window, int64_t channels) {
  return image_shape(window.inner.batch, channels, sizes(window, &WindowAxis::output),
                     window.inner.channels_last);
}

NdWindow plan_nd_window(const OperatorContext& c, const Shape& image, const Shape* filter) {
  NdWindow window = read_window(c, image, filter);
  const Shape spatial = spatial_dims(image, window.inner.channels_last);
  const Padding padding = flag(c, "global_pooling") ? Padding::Valid : read_padding(c);
  for (int i = 0; i < window.rank(); ++i) {
    WindowAxis& a = window.axis(i);
    a.input = spatial[i];
    OPREG_CHECK(fit(a, padding, flag(c, "ceil_mode"), flag(c, "cover_all")),
                "the kernel is larger than the padded input: it spans ", a.span(),
                " on spatial axis ", i, ", where the image ", image, " has ", a.input,
                " plus padding of ", a.pad_begin, " and ", a.pad_end);
  }
  output_shape(window, window.inner.channels).checked_size();
  return window;
}

Window plan_window(const OperatorContext& c, const Shape& image, const Shape* filter) {
  OPREG_CHECK(image.rank() <= 2 + kWindowAxes, "the image must have at most ", kWindowAxes,
              " spatial dimensions, but has shape ", image);
  return plan_nd_window(c, image, filter).inner;
}

NdWindow plan_transposed_window(const OperatorContext& c, const Shape& image, const Shape* filter) {
  NdWindow window = read_window(c, image, filter);
  const Shape spatial = spatial_dims(image, window.inner.channels_last);
  const Shape extra = read_per_axis(c, "adj", Shape::filled(window.rank(), 0), 0);
  const Ints& wanted = c.ints_arg("output_shape");
  OPREG_CHECK(wanted.empty() || static_cast<int>(wanted.size()) == window.rank(),
              "argument 'output_shape' needs ", window.rank(), " spatial sizes, but is ", wanted);
  const Padding padding = read_padding(c);
  const bool same = padding == Padding::SameUpper || padding == Padding::SameLower;
  const bool padded = c.has_arg("pad") || c.has_arg("pads") || c.has_arg("pad_t") ||
                      c.has_arg("pad_l") || c.has_arg("pad_b") || c.has_arg("pad_r");
  for (int i = 0; i < window.rank(); ++i) {
    WindowAxis& a = window.axis(i);
    a.output = spatial[i];
    const int64_t reach = checked_add(checked_mul(a.output - 1, a.stride), a.span() + extra[i]);
    // Caffe2 reads every `legacy_pad` as no padding here.
    a.input = !wanted.empty() ? wanted[i]
              : same          ? checked_mul(a.output, a.stride)
                              : reach - a.pad_begin - a.pad_end;
    OPREG_CHECK(a.input > 0, "the result would have size ", a.input, " on spatial axis ", i,
                ": the windows reach ", reach, ", less padding of ", a.pad_begin, " and ",
                a.pad_end);
    if (same || (!wanted.empty() && !padded)) {
      split_padding(a, std::max<int64_t>(reach - a.input, 0), padding == Padding::SameUpper);
    }
    a.pad_end = reach - a.input - a.pad_begin;
  }
  input_shape(window, window.inner.channels).checked_size();
  return window;
}

}  // namespace opreg
