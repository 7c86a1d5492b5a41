#include "core/operator.h"

namespace opreg {
namespace {

struct Box {
  float top, left, bottom, right;

  float area() const { return (bottom - top) * (right - left); }

  bool overlaps(const Box& other, float threshold) const {
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    const float width = std::min(right, other.right) - std::max(left, other.left);
    const float shared = height * width;
    return height > 0 && width > 0 && shared / (area() + other.area() - shared) > threshold;
  }
};

// Overlap does not depend on which axis comes first.
Box box_at(const float* v, bool centred) {
  if (centred) return {v[0] - v[2] / 2, v[1] - v[3] / 2, v[0] + v[2] / 2, v[1] + v[3] / 2};
  return {std::min(v[0], v[2]), std::min(v[1], v[3]), std::max(v[0], v[2]), std::max(v[1], v[3])};
}

bool plan_suppression(PlanContext& c) {
  const Shape& scores = c.expect_rank(1, 3).shape;
  c.expect_shape(0, {scores[0], scores[2], 4});
  for (int i = 2; i < 5; ++i) {
    if (c.has_input(i)) c.expect_size(i, 1);
  }
  c.defer_output(0, DType::Int64);
  return c.bool_arg("center_point_box");
}

void run_suppression(RunContext& c, const bool& centred) {
  const Shape& shape = c.input(1).shape();
  const int64_t classes = shape[1], count = shape[2], lists = count ? shape[0] * classes : 0;
  const double most = c.has_input(2) ? c.scalar(2) : 0;
  const auto overlap = static_cast<float>(c.has_input(3) ? c.scalar(3) : 0);
  const double least = c.has_input(4) ? c.scalar(4) : -INFINITY;
  OPREG_CHECK(overlap >= 0 && overlap <= 1, "iou_threshold must be from 0 to 1, got ", overlap);

  // Each list's winners end up at the front of its row of candidates.
  const Scratch<int64_t> candidates(lists * count), winners(lists);
  parallel_for(lists, grain_for(16 * count), [&](int64_t begin, int64_t end) {
    const Scratch<Box> kept(count);
    for (int64_t list = begin; list < end; ++list) {
      const float* boxes = c.input<float>(0) + list / classes * count * 4;
      const float* scores = c.input<float>(1) + list * count;
      int64_t* row = &candidates[list * count];
      int64_t size = 0, won = 0;
      for (int64_t i = 0; i < count; ++i) {
        if (scores[i] > least) row[size++] = i;
      }
      std::sort(row, row + size, [&](int64_t a, int64_t b) {
        return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
      });
      for (int64_t k = 0; k < size && won < most; ++k) {
        const Box box = box_at(boxes + 4 * row[k], centred);
        const auto hides = [&](const Box& better) { return better.overlaps(box, overlap); };
        if (std::any_of(kept.data(), kept.data() + won, hides)) continue;
        kept[won] = box;
        row[won++] = row[k];
      }
      winners[list] = won;
    }
  });

  int64_t total = 0;
  for (int64_t list = 0; list < lists; ++list) total += winners[list];
  int64_t* selected = c.allocate_output(0, {total, 3}).data<int64_t>();
  for (int64_t list = 0; list < lists; ++list) {
    for (int64_t k = 0; k < winners[list]; ++k) {
      *selected++ = list / classes;
      *selected++ = list % classes;
      *selected++ = candidates[list * count + k];
    }
  }
}

OPREG_OPERATOR(NonMaxSuppression)
    .doc("For each image and class, takes boxes by falling score, unless they overlap one taken.")
    .input("boxes", DType::Float32, "[images, boxes, 4]: two opposite corners of each.")
    .input("scores", like("boxes"), "[images, classes, boxes].")
    .optional_input("limit", kIndices, "One element: the most boxes for each class. By default 0.")
    .optional_input("iou_threshold", kFloats,
                    "One element: the most intersection over union allowed. By default 0.")
    .optional_input("score_threshold", kFloats, "One element, which a score must exceed.")
    .output("selected", "An int64 row of image, class and box for each that is taken.")
    .arg("center_point_box", 0, "Whether a box is its centre and its sizes instead.")
    .plan(plan_suppression)
    .cpu(run_suppression)
    .zero_gradient();

}  // namespace
}  // namespace opreg
