// The keypoints of Mask R-CNN.
#include "core/operator.h"
#include "kernels/loss/softmax.h"

namespace opreg {
namespace {

struct Heatmaps {
  int64_t regions, keypoints, height, width, box_size;
  bool with_probability;
};

struct Peak {
  double x, y, value;
};

// One step of Newton's method from a pixel, on the 3 by 3 around it, which is mirrored at an edge.
Peak refine(const Heatmaps& plan, const float* map, int64_t x, int64_t y) {
  const auto at = [&](int dx, int dy) -> double {
    const auto step = [](int64_t i, int by, int64_t size) {
      return i + by < 0 || i + by >= size ? i - by : i + by;
    };
    return map[step(y, dy, plan.height) * plan.width + step(x, dx, plan.width)];
  };
  const double top = at(0, 0), gx = (at(1, 0) - at(-1, 0)) / 2, gy = (at(0, 1) - at(0, -1)) / 2;
  const double xx = at(1, 0) - 2 * top + at(-1, 0), yy = at(0, 1) - 2 * top + at(0, -1);
  const double xy = (at(1, 1) - at(-1, 1) - at(1, -1) + at(-1, -1)) / 4;
  const double determinant = xx * yy - xy * xy;
  if (!(std::abs(determinant) >= 1e-4 && std::isfinite(determinant)))
    return {x + 0.0, y + 0.0, top};
  double dx = (gy * xy - gx * yy) / determinant, dy = (gx * xy - gy * xx) / determinant;
  const double excess = std::max({std::abs(dx) / 1.5, std::abs(dy) / 1.5, 1.0});
  dx /= excess;
  dy /= excess;
  return {x + dx, y + dy,
          top + gx * dx + gy * dy + (xx * dx * dx + yy * dy * dy) / 2 + xy * dx * dy};
}

Heatmaps plan_keypoints(PlanContext& c) {
  const Shape &maps = c.expect_rank(0, 4).shape, &boxes = c.expect_rank(1, 2).shape;
  OPREG_CHECK(maps[2] >= 2 && maps[3] >= 2, "the maps of ", c.input_name(0),
              " must be at least 2 by 2, got shape ", maps);
  c.expect_shape(1, {maps[0], std::max<int64_t>(boxes[1], 4)});
  c.set_output(0, DType::Float32, {maps[0], 4, maps[1]});
  return {maps[0], maps[1], maps[2], maps[3], boxes[1], c.bool_arg("should_output_softmax")};
}

void run_keypoints(RunContext& c, const Heatmaps& plan) {
  const int64_t pixels = plan.height * plan.width, count = plan.keypoints;
  parallel_for(plan.regions * count, grain_for(4 * pixels), [&](int64_t begin, int64_t end) {
    const Scratch<float> probabilities(pixels);
    for (int64_t k = begin; k < end; ++k) {
      const float* map = c.input<float>(0) + k * pixels;
      const float* box = c.input<float>(1) + k / count * plan.box_size;
      const int64_t best = std::max_element(map, map + pixels) - map;
      const Peak peak = refine(plan, map, best % plan.width, best / plan.width);
      if (plan.with_probability) softmax<float>({1, pixels, 1}, probabilities.data(), map);
      float* result = c.output<float>(0) + k / count * 4 * count + k % count;
      result[0] = box[0] + (peak.x + 0.5) * std::max(box[2] - box[0], 1.f) / plan.width;
      result[count] = box[1] + (peak.y + 0.5) * std::max(box[3] - box[1], 1.f) / plan.height;
      result[2 * count] = peak.value;
      result[3 * count] = plan.with_probability ? probabilities[best] : 0;
    }
  });
}

OPREG_OPERATOR(HeatmapMaxKeypoint)
    .doc("Finds the peak of each heat map, between pixels, and says where that is in the image.")
    .input("heatmaps", DType::Float32, "[regions, keypoints, H, W], each spanning its region.")
    .input("boxes", DType::Float32, "A row for each region, from left, top, right and bottom on.")
    .output("keypoints", "[regions, 4, keypoints]: x, y, the peak's height, and its probability.")
    .arg("should_output_softmax", 0,
         "Whether the probability is the softmax of the highest pixel. Otherwise it is 0.")
    .plan(plan_keypoints)
    .cpu(run_keypoints)
    .not_differentiable();

}  // namespace
}  // namespace opreg
