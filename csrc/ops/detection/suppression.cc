// Choosing among boxes that overlap: ONNX's operator, and the last step of a Detectron model.
#include "ops/detection/boxes.h"

namespace opreg::detection {
namespace {

// Overlap does not depend on which axis comes first.
Upright box_at(const float* v, bool centred) {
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

  std::vector<Ints> winners(lists);
  parallel_for(lists, grain_for(16 * count), [&](int64_t begin, int64_t end) {
    for (int64_t list = begin; list < end; ++list) {
      const float* boxes = c.input<float>(0) + list / classes * count * 4;
      Ranking ranking(0, least);
      ranking.offer(c.input<float>(1) + list * count, count);
      Suppressor taken(overlap);
      for (const Scored& each : ranking.best()) {
        if (winners[list].size() >= most) break;
        if (taken.take(box_at(boxes + 4 * each.index, centred)))
          winners[list].push_back(each.index);
      }
    }
  });

  int64_t total = 0;
  for (const Ints& each : winners) total += static_cast<int64_t>(each.size());
  int64_t* selected = c.allocate_output(0, {total, 3}).data<int64_t>();
  for (int64_t list = 0; list < lists; ++list) {
    for (const int64_t box : winners[list]) {
      for (const int64_t value : {list / classes, list % classes, box}) *selected++ = value;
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

enum class Decay { None, Linear, Gaussian };

struct Selection {
  BoxFormat format;
  int64_t rows, classes, most;  // Class 0 is the background.
  bool background_first, agnostic, counts_background;
  float least, overlap, sigma, least_decayed;
  Decay decay;

  int64_t boxes_in_a_row() const { return agnostic ? 1 : classes - !background_first; }
  const float* box(const float* boxes, int64_t row, int64_t label) const {
    return boxes +
           (row * boxes_in_a_row() + (agnostic ? 0 : label - !background_first)) * format.size();
  }
};

// Inherited: an FC's result may come as [rows, columns, 1, 1].
const Shape& expect_matrix(const PlanContext& c, int i) {
  const Shape& shape = c.input(i).shape;
  OPREG_CHECK(shape.rank() == 2 || (shape.rank() == 4 && shape[2] == 1 && shape[3] == 1),
              c.input_name(i), " must be a matrix, got shape ", shape);
  return shape;
}

Selection plan_selection(PlanContext& c) {
  const Shape &scores = expect_matrix(c, 0), &boxes = expect_matrix(c, 1);
  const bool gaussian = c.choice_arg("soft_nms_method", {"linear", "gaussian"}) == 1;
  const Selection s{{c.bool_arg("rotated"), c.bool_arg("legacy_plus_one")},
                    scores[0],
                    scores[1],
                    c.int_arg("detections_per_im"),
                    c.bool_arg("input_boxes_include_bg_cls"),
                    c.bool_arg("cls_agnostic_bbox_reg"),
                    c.bool_arg("output_classes_include_bg_cls"),
                    static_cast<float>(c.float_arg("score_thresh")),
                    static_cast<float>(c.float_arg("nms")),
                    static_cast<float>(c.float_arg("soft_nms_sigma")),
                    static_cast<float>(c.float_arg("soft_nms_min_score_thres")),
                    !c.bool_arg("soft_nms_enabled") ? Decay::None
                    : gaussian                      ? Decay::Gaussian
                                                    : Decay::Linear};
  OPREG_CHECK(s.classes >= 1 && s.classes <= kMostExact && s.rows <= INT32_MAX, c.input_name(0),
              " must have from 1 to ", kMostExact, " columns and under 2^31 rows, got shape ",
              scores);
  OPREG_CHECK(s.decay != Decay::Gaussian || s.sigma > 0, "soft_nms_sigma must be positive, got ",
              s.sigma);
  c.expect_shape(1, boxes.with(0, s.rows).with(1, s.boxes_in_a_row() * s.format.size()));
  const int64_t images = c.has_input(2) ? c.expect_rank(2, 1).shape[0] : 1;
  for (int j = 0; j < 3; ++j) c.defer_output(j, DType::Float32);
  c.set_output(3, DType::Float32, {images});
  c.defer_output(4, DType::Int32);
  c.set_output(5, DType::Int32, {images, s.classes});
  return s;
}

// Soft suppression (Bodla et al. 2017): taking a box lowers the scores of those that it overlaps.
template <class BoxOf>
std::vector<Scored> take_softly(const Selection& s, std::vector<Scored> pending, BoxOf box_of) {
  std::vector<Scored> taken;
  while (!pending.empty() && !has_reached(taken.size(), s.most)) {
    const Scored best = taken.emplace_back(*std::min_element(pending.begin(), pending.end()));
    size_t left = 0;
    for (Scored each : pending) {
      if (each.index == best.index) continue;
      const float overlap = s.format.overlap(box_of(best), box_of(each));
      if (s.decay == Decay::Gaussian && overlap > 0)
        each.score *= std::exp(-overlap * overlap / s.sigma);
      if (s.decay == Decay::Linear && overlap > s.overlap) each.score *= 1 - overlap;
      if (each.score >= s.least_decayed) pending[left++] = each;
    }
    pending.resize(left);
  }
  return taken;
}

// Of rows [begin, end). No class needs more boxes than its image may keep.
std::vector<Scored> select_in_class(const RunContext& c, const Selection& s, int64_t begin,
                                    int64_t end, int64_t label) {
  Ranking ranking(0, s.least);
  if (begin < end) {
    const int64_t column = label - !s.background_first;
    ranking.offer(c.input<float>(0) + begin * s.classes + column, end - begin, s.classes);
  }
  const auto box_of = [&](Scored each) {
    return s.box(c.input<float>(1), begin + each.index, label);
  };
  if (s.decay != Decay::None) return take_softly(s, ranking.best(), box_of);
  std::vector<Scored> kept;
  Suppressor taken(s.overlap);
  for (const Scored& each : ranking.best()) {
    if (has_reached(kept.size(), s.most)) break;
    if (taken.take(s.format, box_of(each))) kept.push_back(each);
  }
  return kept;
}

// Cuts the lists of an image's classes, so that only the `most` best boxes are left among them.
void limit_image(std::vector<Scored>* lists, int64_t classes, int64_t most) {
  std::vector<Scored> all;
  for (int64_t label = 0; label < classes; ++label) {
    for (const Scored& each : lists[label]) all.push_back({each.score, label});
  }
  if (!has_reached(all.size(), most)) return;
  std::nth_element(all.begin(), all.begin() + most, all.end());
  for (size_t k = most; k < all.size(); ++k) lists[all[k].index].pop_back();
}

// Where each image's rows start, and where the last one's end.
Ints image_starts(const RunContext& c, int64_t rows) {
  if (!c.has_input(2)) return {0, rows};
  Ints starts{0};
  for (int64_t n = 0; n < c.input(2).size(); ++n) {
    const float count = c.input<float>(2)[n];
    OPREG_CHECK(count >= 0 && count <= rows && count == std::floor(count), c.input_name(2),
                " must hold whole numbers up to ", rows, ", but has ", count, " at position ", n);
    starts.push_back(starts.back() + static_cast<int64_t>(count));
  }
  OPREG_CHECK(starts.back() == rows, c.input_name(2), " adds up to ", starts.back(),
              ", but there are ", rows, " rows");
  return starts;
}

void run_selection(RunContext& c, const Selection& s) {
  const Ints starts = image_starts(c, s.rows);
  const auto images = static_cast<int64_t>(starts.size()) - 1;
  std::vector<std::vector<Scored>> lists(images * s.classes);
  const int64_t work = 4 * s.rows / std::max<int64_t>(images, 1);
  parallel_for(images * s.classes, grain_for(work), [&](int64_t begin, int64_t end) {
    for (int64_t list = begin; list < end; ++list) {
      const int64_t n = list / s.classes, label = list % s.classes;
      if (label > 0) lists[list] = select_in_class(c, s, starts[n], starts[n + 1], label);
    }
  });
  for (int64_t n = 0; n < images; ++n) limit_image(&lists[n * s.classes], s.classes, s.most);

  int64_t total = 0;
  for (const auto& list : lists) total += static_cast<int64_t>(list.size());
  float* scores = c.allocate_output(0, {total}).data<float>();
  float* boxes = c.allocate_output(1, {total, s.format.size()}).data<float>();
  float* labels = c.allocate_output(2, {total}).data<float>();
  int32_t* keeps = c.has_output(4) ? c.allocate_output(4, {total}).data<int32_t>() : nullptr;
  for (int64_t n = 0; n < images; ++n) {
    size_t count = 0;
    for (int64_t label = 0; label < s.classes; ++label) {
      const std::vector<Scored>& list = lists[n * s.classes + label];
      for (const Scored& each : list) {
        const float* box = s.box(c.input<float>(1), starts[n] + each.index, label);
        boxes = std::copy_n(box, s.format.size(), boxes);
        *scores++ = each.score;
        *labels++ = static_cast<float>(label - !s.counts_background);
        if (keeps) *keeps++ = static_cast<int32_t>(each.index);
      }
      count += list.size();
      if (auto* sizes = c.output<int32_t>(5)) sizes[n * s.classes + label] = list.size();
    }
    if (float* splits = c.output<float>(3)) splits[n] = static_cast<float>(count);
  }
}

OPREG_OPERATOR(BoxWithNMSLimit)
    .doc(
        "Suppresses overlapping boxes within each class but the background, and keeps each "
        "image's best. Results go by image, then class, then falling score.")
    .input("scores", DType::Float32, "[rows, classes].")
    .input("boxes", DType::Float32, "[rows, classes * 4], or * 5 if rotated.")
    .optional_input("batch_splits", DType::Float32,
                    "The rows of each image. By default, one image.")
    .output("kept_scores", "One for each box that is kept.")
    .output("kept_boxes", "A row for each.")
    .output("classes", "The class of each, as float32.")
    .optional_output("kept_splits", "How many each image keeps, as float32.")
    .optional_output("keeps", "The int32 row of each, counted within its image.")
    .optional_output("keeps_size", "int32 [images, classes]: how many are kept.")
    .arg("score_thresh", 0.05, "What a score must exceed.")
    .arg("nms", 0.3, "The most intersection over union with a better box.")
    .arg("detections_per_im", 100, "The most boxes for an image; any number if not positive.")
    .arg("soft_nms_enabled", 0, "Whether overlap lowers a box's score instead of removing it.")
    .arg("soft_nms_method", "linear",
         "The factor: `linear` is 1 - overlap above `nms`, and `gaussian` exp(-overlap^2 / sigma).")
    .arg("soft_nms_sigma", 0.5, "That sigma.")
    .arg("soft_nms_min_score_thres", 0.001, "The least score that a box may be lowered to.")
    .arg("cls_agnostic_bbox_reg", 0, "Whether a row has one box for all its classes.")
    .arg("input_boxes_include_bg_cls", 1,
         "Whether the background comes first. If not, it has the last score and no box.")
    .arg("output_classes_include_bg_cls", 1, "Whether the other classes count from 1, or from 0.")
    .with(rotated_arg)
    .with(plus_one_arg)
    .plan(plan_selection)
    .cpu(run_selection)
    .not_differentiable();

}  // namespace
}  // namespace opreg::detection
