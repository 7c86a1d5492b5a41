// Boxes, how much they overlap, and choosing the best of them.
#pragma once

#include "core/operator.h"

namespace opreg::detection {

// Images and classes are numbered in float32 tensors, which count exactly up to here.
inline constexpr int64_t kMostExact = 1 << 24;

// Limits that are not positive are no limits.
inline bool has_reached(size_t count, int64_t most) {
  return most > 0 && count >= static_cast<size_t>(most);
}

struct Point {
  double x, y;
};

struct Upright {
  float left, top, right, bottom;
};

struct Rotated {
  double x, y, width, height, cosine, sine;

  // Counter-clockwise, as seen with y pointing down.
  Rotated(double x, double y, double width, double height, double degrees);

  // From an offset along the box's own sides to one along the image's.
  Point turned(Point p) const { return {p.x * cosine + p.y * sine, p.y * cosine - p.x * sine}; }
};

// Intersection over union. Without an intersection it may be NaN, which exceeds no threshold.
inline float overlap(const Upright& a, const Upright& b) {
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  const float shared = std::max(width, 0.f) * std::max(height, 0.f);
  return shared / ((a.right - a.left) * (a.bottom - a.top) +
                   (b.right - b.left) * (b.bottom - b.top) - shared);
}
float overlap(const Rotated& a, const Rotated& b);

// How Detectron's operators write a box: left, top, right and bottom, or if rotated the centre's x
// and y, width, height and degrees.
struct BoxFormat {
  bool rotated;
  bool plus_one;  // Whether right and bottom name the last pixels inside, and not the edges.

  int64_t size() const { return 4 + rotated; }
  Upright as_upright(const float* v) const {
    return {v[0], v[1], v[2] + plus_one, v[3] + plus_one};
  }
  static Rotated as_rotated(const float* v) { return {v[0], v[1], v[2], v[3], v[4]}; }
  float overlap(const float* a, const float* b) const {
    return rotated ? detection::overlap(as_rotated(a), as_rotated(b))
                   : detection::overlap(as_upright(a), as_upright(b));
  }
};

void rotated_arg(Schema& schema);
void plus_one_arg(Schema& schema);

// Better ones come first, and of equals the earlier.
struct Scored {
  float score;
  int64_t index;

  bool operator<(const Scored& other) const {
    return score != other.score ? score > other.score : index < other.index;
  }
};

// Finds the `most` best of the scores above `least`. NaN is never among them.
class Ranking {
 public:
  explicit Ranking(int64_t most, double least = -HUGE_VAL) : most_(most), least_(least) {}

  // Indices go on from those of the last call.
  void offer(const float* scores, int64_t count, int64_t stride = 1);
  std::vector<Scored> best();

 private:
  void prune();

  int64_t most_, offered_ = 0;
  double least_;
  std::vector<Scored> candidates_;
};

// Non-maximum suppression. It is offered boxes of one kind, by falling score.
class Suppressor {
 public:
  explicit Suppressor(float threshold) : threshold_(threshold) {}

  // Takes the box, and says so, unless it overlaps one that was taken by more than the threshold.
  bool take(const Upright& box);
  bool take(const Rotated& box);
  bool take(const BoxFormat& format, const float* box) {
    return format.rotated ? take(format.as_rotated(box)) : take(format.as_upright(box));
  }

 private:
  // Side by side, so that a group is compared in vectors. Unused places hold NaN.
  static constexpr int kGroup = 16;
  struct Group {
    float left[kGroup], top[kGroup], right[kGroup], bottom[kGroup];
  };

  float threshold_;
  int filled_ = kGroup;  // Of the last group.
  std::vector<Group> groups_;
  std::vector<Rotated> rotated_;
};

}  // namespace opreg::detection
