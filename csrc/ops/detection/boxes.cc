#include "ops/detection/boxes.h"

namespace opreg::detection {
namespace {

struct Polygon {
  // A cut adds one corner at most, but rounding could make it half as many again.
  Point corners[20];
  int count = 0;

  // The part where x is at most `limit`, turned by a right angle for the next cut.
  Polygon cut(double limit) const {
    Polygon part;
    for (int i = 0; i < count; ++i) {
      const Point a = corners[i], b = corners[i + 1 < count ? i + 1 : 0];
      if (a.x <= limit) part.corners[part.count++] = {a.y, -a.x};
      if ((a.x <= limit) != (b.x <= limit)) {
        part.corners[part.count++] = {a.y + (b.y - a.y) * (limit - a.x) / (b.x - a.x), -limit};
      }
    }
    return part;
  }

  double area() const {
    double twice = 0;
    for (int i = 0; i < count; ++i) {
      const Point a = corners[i], b = corners[i + 1 < count ? i + 1 : 0];
      twice += a.x * b.y - a.y * b.x;
    }
    return std::abs(twice) / 2;
  }
};

}  // namespace

Rotated::Rotated(double x, double y, double width, double height, double degrees)
    : x(x),
      y(y),
      width(width),
      height(height),
      cosine(std::cos(degrees * M_PI / 180)),
      sine(std::sin(degrees * M_PI / 180)) {}

// Cuts `b` by the four sides of `a`, in the frame where `a` is upright.
float overlap(const Rotated& a, const Rotated& b) {
  const double dx = b.x - a.x, dy = b.y - a.y;
  // A bound on the square of the sum of their half diagonals.
  const double reach =
      (a.width * a.width + a.height * a.height + b.width * b.width + b.height * b.height) / 2;
  if (!(dx * dx + dy * dy < reach && std::min({a.width, a.height, b.width, b.height}) > 0))
    return 0;
  Polygon shape;
  for (const Point sign : {Point{-1, -1}, Point{1, -1}, Point{1, 1}, Point{-1, 1}}) {
    const Point offset = b.turned({sign.x * b.width / 2, sign.y * b.height / 2});
    const double x = dx + offset.x, y = dy + offset.y;
    shape.corners[shape.count++] = {x * a.cosine - y * a.sine, x * a.sine + y * a.cosine};
  }
  const double shared =
      shape.cut(a.width / 2).cut(a.height / 2).cut(a.width / 2).cut(a.height / 2).area();
  return static_cast<float>(shared / (a.width * a.height + b.width * b.height - shared));
}

void rotated_arg(Schema& schema) {
  schema.arg("rotated", 0,
             "Whether a box is its centre's x and y, width, height and counter-clockwise degrees, "
             "and not left, top, right and bottom.");
}

void plus_one_arg(Schema& schema) {
  schema.arg("legacy_plus_one", 1, "Whether a box's width is right - left + 1, and so its height.");
}

void Ranking::offer(const float* scores, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    if (!(scores[i * stride] > least_)) continue;
    candidates_.push_back({scores[i * stride], offered_ + i});
    if (has_reached(candidates_.size() / 2, most_)) prune();
  }
  offered_ += count;
}

// Later scores must then beat the worst that is left.
void Ranking::prune() {
  std::nth_element(candidates_.begin(), candidates_.begin() + (most_ - 1), candidates_.end());
  candidates_.resize(most_);
  least_ = candidates_.back().score;
}

std::vector<Scored> Ranking::best() {
  if (has_reached(candidates_.size(), most_)) prune();
  std::sort(candidates_.begin(), candidates_.end());
  return std::move(candidates_);
}

bool Suppressor::take(const Upright& given) {
  const Upright box = given;  // A copy, which the compiler keeps in registers.
  for (const Group& group : groups_) {
    int hidden = 0;
    for (int k = 0; k < kGroup; ++k) {
      hidden |=
          overlap({group.left[k], group.top[k], group.right[k], group.bottom[k]}, box) > threshold_;
    }
    if (hidden) return false;
  }
  if (filled_ == kGroup) {
    std::fill_n(groups_.emplace_back().left, kGroup, NAN);
    filled_ = 0;
  }
  Group& last = groups_.back();
  last.left[filled_] = box.left;
  last.top[filled_] = box.top;
  last.right[filled_] = box.right;
  last.bottom[filled_++] = box.bottom;
  return true;
}

bool Suppressor::take(const Rotated& box) {
  for (const Rotated& better : rotated_) {
    if (overlap(better, box) > threshold_) return false;
  }
  rotated_.push_back(box);
  return true;
}

}  // namespace opreg::detection
