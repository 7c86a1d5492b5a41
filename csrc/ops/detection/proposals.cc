// Boxes from the shifts that a network predicts, as in Faster R-CNN (Ren et al. 2015).
#include "ops/detection/boxes.h"

namespace opreg::detection {
namespace {

struct Decoder {
  BoxFormat format;
  float weights[4] = {1, 1, 1, 1};
  bool wraps = false;
  float least_angle = 0, most_angle = 0, upright_angle = 0;

  Decoder(const PlanContext& c, bool rotated) : format{rotated, c.bool_arg("legacy_plus_one")} {
    if (!rotated) return;
    const int64_t low = c.int_arg("angle_bound_lo", -kMostExact, kMostExact);
    const int64_t high = c.int_arg("angle_bound_hi", -kMostExact, kMostExact);
    wraps = c.bool_arg("angle_bound_on");
    OPREG_CHECK(!wraps || (high > low && (high - low) % 180 == 0),
                "angle_bound_hi must exceed angle_bound_lo by a multiple of 180, got ", high,
                " and ", low);
    least_angle = static_cast<float>(low);
    most_angle = static_cast<float>(high);
    upright_angle = static_cast<float>(c.float_arg("clip_angle_thresh"));
  }

  // Moves and stretches `from`, and clips the result to an image. `size` is its width and height.
  void decode(float* to, const float* from, const float* deltas, const float* size) const {
    const float most_growth = std::log(1000.f / 16), plus = format.plus_one;
    if (format.rotated) to[4] = wrapped(from[4] + deltas[4] * static_cast<float>(180 / M_PI));
    for (int axis = 0; axis < 2; ++axis) {
      const auto clipped = [&](float at) { return std::max(std::min(at, size[axis] - plus), 0.f); };
      float side = format.rotated ? from[axis + 2] : from[axis + 2] - from[axis] + plus;
      float centre = format.rotated ? from[axis] : from[axis] + side / 2;
      centre += deltas[axis] / weights[axis] * side;
      side *= std::exp(std::min(deltas[axis + 2] / weights[axis + 2], most_growth));
      if (!format.rotated) {
        to[axis] = clipped(centre - side / 2);
        to[axis + 2] = clipped(centre + side / 2 - plus);
        continue;
      }
      if (std::abs(to[4]) <= upright_angle) {
        const float low = clipped(centre - (side - plus) / 2),
                    high = clipped(centre + (side - plus) / 2);
        centre = (low + high) / 2;
        side = high - low + plus;
      }
      to[axis] = centre;
      to[axis + 2] = side;
    }
  }

  // Inherited: by one period at most.
  float wrapped(float angle) const {
    const float period = wraps ? most_angle - least_angle : 0;
    return angle < least_angle ? angle + period : angle > most_angle ? angle - period : angle;
  }
};

void decoder_args(Schema& schema) {
  schema.arg("angle_bound_on", 1, "Whether rotated boxes' angles wrap around between two bounds.")
      .arg("angle_bound_lo", -90, "The lower bound.")
      .arg("angle_bound_hi", 90, "The upper bound, a multiple of 180 above it.")
      .arg("clip_angle_thresh", 1.0, "Boxes turned by more degrees are not clipped to the image.")
      .with(plus_one_arg)
      .ignore_args({"correct_transform_coords"});
}

constexpr const char* kImageInfoDoc =
    "[images, 3]: each one's height and width, and the scale by which it was resized to those.";

struct ImageInfo {
  float height, width, scale;
};

std::vector<ImageInfo> read_image_info(const RunContext& c) {
  std::vector<ImageInfo> images;
  for (int64_t n = 0; n < c.input(2).shape()[0]; ++n) {
    const float* row = c.input<float>(2) + 3 * n;
    OPREG_CHECK(row[0] >= 0 && row[1] >= 0 && row[2] > 0, "row ", n, " of ", c.input_name(2),
                " must be a height, a width and a positive scale, got ", row[0], ", ", row[1],
                " and ", row[2]);
    images.push_back({row[0], row[1], row[2]});
  }
  return images;
}

struct Transform {
  Decoder decoder;
  int64_t rows, classes;
  bool numbered, rescales;
};

Transform plan_transform(PlanContext& c) {
  Decoder decoder(c, c.bool_arg("rotated"));
  const Shape &rois = c.expect_rank(0, 2).shape, &deltas = c.expect_rank(1, 2).shape;
  const int64_t size = decoder.format.size(), images = c.expect_rank(2, 2).shape[0];
  OPREG_CHECK(rois[1] == size || rois[1] == size + 1, c.input_name(0), " must have ", size, " or ",
              size + 1, " columns, got shape ", rois);
  OPREG_CHECK(deltas[0] == rois[0] && deltas[1] % size == 0, c.input_name(1), " must have ",
              rois[0], " rows and a multiple of ", size, " columns, got shape ", deltas);
  c.expect_shape(2, {rois[1] > size ? images : 1, 3});
  if (c.has_arg("weights")) {
    const std::vector<float>& weights = c.floats_arg("weights");
    OPREG_CHECK(weights.size() == 4 && !std::count(weights.begin(), weights.end(), 0.f),
                "argument 'weights' must be four numbers other than 0");
    std::copy_n(weights.begin(), 4, decoder.weights);
  }
  c.set_output(0, c.input(1));
  c.set_output(1, DType::Float32, {images});
  return {decoder, rois[0], deltas[1] / size, rois[1] > size, c.bool_arg("apply_scale")};
}

void run_transform(RunContext& c, const Transform& t) {
  const std::vector<ImageInfo> images = read_image_info(c);
  const int64_t size = t.decoder.format.size();
  const auto roi = [&](int64_t row) { return c.input<float>(0) + row * (size + t.numbered); };
  const auto image_of = [&](int64_t row) { return t.numbered ? *roi(row) : 0.0; };
  Ints counts(images.size());
  for (int64_t row = 0; row < t.rows; ++row) {
    OPREG_CHECK(image_of(row) >= 0 && image_of(row) < images.size(), "row ", row, " of ",
                c.input_name(0), " is for image ", image_of(row), ", but there are ",
                images.size());
    ++counts[static_cast<size_t>(image_of(row))];
  }
  if (float* splits = c.output<float>(1)) std::copy(counts.begin(), counts.end(), splits);
  parallel_for(t.rows, grain_for(64 * t.classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      // Boxes are decoded in the image as it was before it was resized.
      const ImageInfo& image = images[static_cast<size_t>(image_of(row))];
      const float extent[] = {std::round(image.width / image.scale),
                              std::round(image.height / image.scale)};
      float from[5];
      for (int i = 0; i < size; ++i) from[i] = roi(row)[t.numbered + i] / (i < 4 ? image.scale : 1);
      const float* deltas = c.input<float>(1) + row * t.classes * size;
      float* to = c.output<float>(0) + row * t.classes * size;
      for (int64_t k = 0; k < t.classes; ++k, deltas += size, to += size) {
        t.decoder.decode(to, from, deltas, extent);
        for (int i = 0; t.rescales && i < 4; ++i) to[i] *= image.scale;
      }
    }
  });
}

OPREG_OPERATOR(BBoxTransform)
    .doc("Moves and stretches each region once for each class, and clips the boxes to its image.")
    .input("rois", DType::Float32,
           "A row for each: its image, then its box. With one image, that column is optional.")
    .input("deltas", DType::Float32,
           "For each row and class: the centre's move in widths and in heights, the logarithms of "
           "their growth, and if rotated a turn in radians.")
    .input("im_info", DType::Float32, kImageInfoDoc)
    .output("boxes", "Shaped like `deltas`.")
    .optional_output("batch_splits", "How many rows each image has, as float32.")
    .optional_arg("weights", ArgType::Floats, "What the first four deltas are divided by; 1 each.")
    .arg("apply_scale", 1, "Whether the boxes are in the resized image, or in the original.")
    .with(rotated_arg)
    .with(decoder_args)
    .plan(plan_transform)
    .cpu(run_transform)
    .not_differentiable();

struct Proposing {
  Decoder decoder;
  int64_t anchors, height, width, considered, most;
  float stride, overlap, least_side;
};

Proposing plan_proposals(PlanContext& c) {
  const Shape &scores = c.expect_rank(0, 4).shape, &anchors = c.expect_rank(3, 2).shape;
  OPREG_CHECK(anchors[1] == 4 || anchors[1] == 5, c.input_name(3),
              " must have 4 or 5 columns, got shape ", anchors);
  c.expect_shape(1, scores.with(1, scores[1] * anchors[1]));
  c.expect_shape(2, {scores[0], 3});
  c.expect_shape(3, {scores[1], anchors[1]});
  const double scale = c.float_arg("spatial_scale");
  OPREG_CHECK(scale > 0, "spatial_scale must be positive, got ", scale);
  for (int j = 0; j < 2; ++j) c.defer_output(j, DType::Float32);
  return {{c, anchors[1] == 5},
          scores[1],
          scores[2],
          scores[3],
          c.int_arg("pre_nms_topN"),
          c.int_arg("post_nms_topN"),
          static_cast<float>(1 / scale),
          static_cast<float>(c.float_arg("nms_thresh")),
          static_cast<float>(c.float_arg("min_size"))};
}

struct Proposal {
  float score, box[5];
};

bool is_worth_proposing(const Proposing& p, const float* box, const ImageInfo& image) {
  const BoxFormat& format = p.decoder.format;
  const auto fits = [&](int axis, float size) {
    const float side = format.rotated ? box[axis + 2] : box[axis + 2] - box[axis] + format.plus_one;
    return side >= p.least_side * image.scale && box[axis] + (format.rotated ? 0 : side / 2) < size;
  };
  return fits(0, image.width) && fits(1, image.height);
}

// A box is decoded only when its turn comes, which for most it never does.
std::vector<Proposal> propose(const RunContext& c, const Proposing& p, int64_t n,
                              const ImageInfo& image) {
  const BoxFormat& format = p.decoder.format;
  const int64_t size = format.size(), pixels = p.height * p.width, count = p.anchors * pixels;
  const float extent[] = {std::floor(image.width), std::floor(image.height)};
  Ranking ranking(p.considered);
  ranking.offer(c.input<float>(0) + n * count, count);
  Suppressor taken(p.overlap);
  std::vector<Proposal> proposals;
  for (const Scored& each : ranking.best()) {
    if (has_reached(proposals.size(), p.most)) break;
    const int64_t a = each.index / pixels, pixel = each.index % pixels;
    const float shift[] = {pixel % p.width * p.stride, pixel / p.width * p.stride};
    float anchor[5], deltas[5];
    for (int i = 0; i < size; ++i) {
      const bool is_position = i < (format.rotated ? 2 : 4);
      anchor[i] = c.input<float>(3)[a * size + i] + (is_position ? shift[i % 2] : 0);
      deltas[i] = c.input<float>(1)[((n * p.anchors + a) * size + i) * pixels + pixel];
    }
    Proposal proposal{each.score, {}};
    p.decoder.decode(proposal.box, anchor, deltas, extent);
    if (is_worth_proposing(p, proposal.box, image) && taken.take(format, proposal.box)) {
      proposals.push_back(proposal);
    }
  }
  return proposals;
}

void run_proposals(RunContext& c, const Proposing& p) {
  const std::vector<ImageInfo> images = read_image_info(c);
  std::vector<std::vector<Proposal>> found(images.size());
  parallel_for(images.size(), grain_for(8 * p.anchors * p.height * p.width),
               [&](int64_t begin, int64_t end) {
                 for (int64_t n = begin; n < end; ++n) found[n] = propose(c, p, n, images[n]);
               });
  const int64_t size = p.decoder.format.size();
  int64_t total = 0;
  for (const auto& proposals : found) total += static_cast<int64_t>(proposals.size());
  float* rois = c.allocate_output(0, {total, 1 + size}).data<float>();
  float* scores = c.allocate_output(1, {total}).data<float>();
  for (size_t n = 0; n < found.size(); ++n) {
    for (const Proposal& each : found[n]) {
      *rois++ = static_cast<float>(n);
      rois = std::copy_n(each.box, size, rois);
      *scores++ = each.score;
    }
  }
}

OPREG_DECLARATIONS {
  for (const char* name : {"GenerateProposals", "GenerateProposalsCPP"}) {
    declare(name)
        .doc(
            "Decodes the best-scoring anchors of each image as BBoxTransform does, and drops the "
            "boxes that are small or overlap a better one.")
        .input("scores", DType::Float32, "[images, anchors, H, W]. NaN and -inf are never chosen.")
        .input("bbox_deltas", DType::Float32, "[images, anchors * 4, H, W], or * 5 if rotated.")
        .input("im_info", DType::Float32, kImageInfoDoc)
        .input("anchors", DType::Float32,
               "The boxes at the first pixel. With five columns they are rotated.")
        .output("rois", "A row for each proposal: its image, then its box.")
        .output("rois_probs", "The score of each, falling within each image.")
        .arg("spatial_scale", 0.0625, "From the images' coordinates to pixels of `scores`.")
        .arg("pre_nms_topN", 6000, "How many anchors of an image to consider; all if not positive.")
        .arg("post_nms_topN", 300, "The most proposals for an image; any number if not positive.")
        .arg("nms_thresh", 0.7, "The most intersection over union with a better box.")
        .arg("min_size", 16.0, "The least side of a box, before its image was resized.")
        .with(decoder_args)
        .plan(plan_proposals)
        .cpu(run_proposals)
        .not_differentiable();
  }
}

}  // namespace
}  // namespace opreg::detection
