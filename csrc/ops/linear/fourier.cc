// The discrete Fourier transform of any length, in O(n log n).
#include <complex>

#include "core/operator.h"

namespace opreg {
namespace {

using Complex = std::complex<double>;

// The operator of std::complex is several times slower, because it tries to rescue infinities.
Complex times(Complex a, Complex b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// exp(-2 pi i k / n).
Complex root(int64_t k, int64_t n) { return std::polar(1.0, -2 * M_PI * k / n); }

// A power of two is transformed directly. Any other length becomes a convolution with a chirp
// (Bluestein 1970), which is computed by transforms of a larger power of two.
class Transform {
 public:
  explicit Transform(int64_t length) : length_(length) {
    const bool direct = (length & (length - 1)) == 0;
    while (size_ < (direct ? length : 2 * length - 1)) size_ *= 2;
    roots_.resize(size_ / 2);
    for (int64_t k = 0; k < size_ / 2; ++k) roots_[k] = root(k, size_);
    if (direct) return;
    chirp_.resize(length);
    filter_.resize(size_);
    for (int64_t k = 0, square = 0; k < length; square = (square + 2 * k++ + 1) % (2 * length)) {
      chirp_[k] = root(square, 2 * length);
      filter_[k] = filter_[(size_ - k) % size_] = std::conj(chirp_[k]) / double(size_);
    }
    butterflies(filter_.data());
  }

  int64_t work_size() const { return size_; }

  // Transforms the first `length` of `work_size()` numbers, in place.
  void operator()(Complex* z) const {
    if (chirp_.empty()) return butterflies(z);
    for (int64_t k = 0; k < size_; ++k) z[k] = k < length_ ? times(z[k], chirp_[k]) : 0;
    butterflies(z);
    for (int64_t k = 0; k < size_; ++k) z[k] = std::conj(times(z[k], filter_[k]));
    butterflies(z);
    for (int64_t k = 0; k < length_; ++k) z[k] = times(std::conj(z[k]), chirp_[k]);
  }

 private:
  void butterflies(Complex* z) const {
    for (int64_t i = 1, reversed = 0; i < size_; ++i) {
      int64_t bit = size_ / 2;
      for (; reversed & bit; bit /= 2) reversed ^= bit;
      reversed ^= bit;
      if (i < reversed) std::swap(z[i], z[reversed]);
    }
    for (int64_t half = 1; half < size_; half *= 2) {
      const int64_t step = size_ / (2 * half);
      for (Complex* block = z; block < z + size_; block += 2 * half) {
        for (int64_t k = 0; k < half; ++k) {
          const Complex odd = times(block[half + k], roots_[k * step]);
          block[half + k] = block[k] - odd;
          block[k] += odd;
        }
      }
    }
  }

  int64_t length_, size_ = 1;
  std::vector<Complex> roots_, chirp_, filter_;
};

struct Signals {
  int64_t length;
  double sign;  // Conjugating before and after reverses the direction.
  mutable std::unique_ptr<Transform> transform;  // Made by the first run, not by shape inference.
};

Signals plan_fft(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 2);
  OPREG_CHECK(x.shape.back() == 2, c.input_name(0),
              " must have real and imaginary parts along its last axis, got shape ", x.shape);
  c.set_output(0, x);
  return {x.shape[x.rank() - 2], c.bool_arg("inverse") ? -1.0 : 1.0, nullptr};
}

template <class T>
void run_fft(RunContext& c, const Signals& plan) {
  if (c.input(0).size() == 0) return;
  if (!plan.transform) plan.transform = std::make_unique<Transform>(plan.length);
  const Transform& transform = *plan.transform;
  const int64_t n = plan.length, count = c.input(0).size() / (2 * n);
  parallel_for(count, grain_for(64 * transform.work_size()), [&](int64_t begin, int64_t end) {
    const Scratch<Complex> z(transform.work_size());
    for (int64_t i = begin; i < end; ++i) {
      const T* x = c.input<T>(0) + 2 * n * i;
      T* y = c.output<T>(0) + 2 * n * i;
      for (int64_t k = 0; k < n; ++k) z[k] = {x[2 * k], plan.sign * x[2 * k + 1]};
      transform(z.data());
      for (int64_t k = 0; k < n; ++k) {
        y[2 * k] = static_cast<T>(z[k].real());
        y[2 * k + 1] = static_cast<T>(plan.sign * z[k].imag());
      }
    }
  });
}

OPREG_OPERATOR(FFT)
    .doc("The discrete Fourier transform of each complex signal, computed in float64.")
    .input("X", kFloats, "[..., length, 2]: real and imaginary parts. Any length will do.")
    .output("Y", "Shaped like X.")
    .arg("inverse", 0, "Whether the exponent is positive. Neither direction divides by the length.")
    .allow_in_place("X", "Y")
    .plan(plan_fft)
    .cpu(OPREG_EACH(run_fft, float, double));

}  // namespace
}  // namespace opreg
