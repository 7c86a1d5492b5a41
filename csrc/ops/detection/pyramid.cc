// Feature pyramids (Lin et al. 2017): merging the levels' proposals, handing each to the level that
// suits its size, and putting what was pooled there back in order.
#include "kernels/movement/gather_scatter.h"
#include "ops/detection/boxes.h"

namespace opreg::detection {
namespace {

using Rois = std::vector<const float*>;  // Each points to a row of five.

void write_rois(RunContext& c, int j, const Rois& rois) {
  float* to = c.allocate_output(j, {static_cast<int64_t>(rois.size()), 5}).data<float>();
  for (const float* roi : rois) to = std::copy_n(roi, 5, to);
}

int count_levels(const PlanContext& c, const std::string& prefix) {
  const int64_t lowest = c.int_arg(prefix + "_min_level", -64, 64);
  return static_cast<int>(c.int_arg(prefix + "_max_level", lowest, 64) - lowest + 1);
}

void expect_rois(const PlanContext& c, int i) {
  c.expect_shape(i, {c.expect_rank(i, 2).shape[0], 5});
}

struct Collecting {
  int levels;
  int64_t most;

  explicit Collecting(PlanContext& c)
      : levels(count_levels(c, "rpn")), most(c.int_arg("rpn_post_nms_topN")) {
    OPREG_CHECK(c.num_inputs() == 2 * levels, "with ", levels,
                " levels from rpn_min_level to rpn_max_level, the number of inputs must be ",
                2 * levels, ", got ", c.num_inputs());
    for (int i = 0; i < levels; ++i) {
      expect_rois(c, i);
      c.expect_size(levels + i, c.input(i).shape[0]);
    }
    c.defer_output(0, DType::Float32);
  }

  Rois best(const RunContext& c) const {
    Ranking ranking(most);
    Rois all, chosen;
    for (int i = 0; i < levels; ++i) {
      const int64_t count = c.input(i).shape()[0];
      ranking.offer(c.input<float>(levels + i), count);
      for (int64_t r = 0; r < count; ++r) all.push_back(c.input<float>(i) + 5 * r);
    }
    for (const Scored& each : ranking.best()) chosen.push_back(all[each.index]);
    return chosen;
  }
};

struct Distributing {
  int first, levels;  // The first is an output.
  float lowest, canonical_level, canonical_scale, plus;

  Distributing(PlanContext& c, int first_output)
      : first(first_output),
        levels(count_levels(c, "roi")),
        lowest(static_cast<float>(c.int_arg("roi_min_level"))),
        canonical_level(static_cast<float>(c.int_arg("roi_canonical_level"))),
        canonical_scale(static_cast<float>(c.int_arg("roi_canonical_scale", 1))),
        plus(c.bool_arg("legacy_plus_one")) {
    OPREG_CHECK(c.num_outputs() == first + levels + 1, "with ", levels,
                " levels from roi_min_level to roi_max_level, the number of outputs must be ",
                first + levels + 1, ", got ", c.num_outputs());
    for (int j = 0; j < levels; ++j) c.defer_output(first + j, DType::Float32);
    c.defer_output(first + levels, DType::Int32);
  }

  // Counted from the lowest.
  int level_of(const float* roi) const {
    const float area = (roi[3] - roi[1] + plus) * (roi[4] - roi[2] + plus);
    OPREG_CHECK(area >= 0, "the region (", roi[1], ", ", roi[2], ", ", roi[3], ", ", roi[4],
                ") has the area ", area);
    const float level = canonical_level + std::log2(std::sqrt(area) / canonical_scale + 1e-6f);
    return static_cast<int>(std::clamp(std::floor(level) - lowest, 0.f, levels - 1.f));
  }

  void write(RunContext& c, const Rois& rois) const {
    std::vector<Ints> members(levels);
    for (size_t r = 0; r < rois.size(); ++r) members[level_of(rois[r])].push_back(r);
    const Shape shape{static_cast<int64_t>(rois.size())};
    int32_t* places = c.allocate_output(first + levels, shape).data<int32_t>();
    int32_t place = 0;
    for (int j = 0; j < levels; ++j) {
      Rois level;
      for (const int64_t r : members[j]) {
        level.push_back(rois[r]);
        places[r] = place++;
      }
      write_rois(c, first + j, level);
    }
  }
};

void declare_collecting(Schema& schema) {
  schema
      .variadic_input("proposals", DType::Float32,
                      "Each level's [rows, 5] regions, then each level's scores.", 2)
      .output("rois", "The best regions of all the images together, by falling score.")
      .arg("rpn_min_level", 2, "The first level of the inputs.")
      .arg("rpn_max_level", 6, "The last.")
      .arg("rpn_post_nms_topN", 2000, "The most regions to keep; all if not positive.");
}

void declare_distributing(Schema& schema) {
  schema.variadic_output("rois_of_level", "The regions of each level, in their order.")
      .output("rois_idx_restore", "int32: where each region is once the levels are concatenated.")
      .arg("roi_min_level", 2, "The first level of the outputs.")
      .arg("roi_max_level", 5, "The last.")
      .arg("roi_canonical_level", 4, "The level of a square of `roi_canonical_scale` pixels.")
      .arg("roi_canonical_scale", 224, "A region with twice that side goes one level up.")
      .with(plus_one_arg);
}

Collecting plan_collect(PlanContext& c) { return Collecting(c); }
void run_collect(RunContext& c, const Collecting& plan) { write_rois(c, 0, plan.best(c)); }

OPREG_OPERATOR(CollectRpnProposals)
    .doc("Keeps the best of the proposals from all the levels of a feature pyramid.")
    .with(declare_collecting)
    .plan(plan_collect)
    .cpu(run_collect)
    .not_differentiable();

Distributing plan_distribute(PlanContext& c) {
  expect_rois(c, 0);
  return {c, 0};
}

void run_distribute(RunContext& c, const Distributing& plan) {
  Rois rois(c.input(0).shape()[0]);
  for (size_t r = 0; r < rois.size(); ++r) rois[r] = c.input<float>(0) + 5 * r;
  plan.write(c, rois);
}

OPREG_OPERATOR(DistributeFpnProposals)
    .doc("Hands each region to the level of a feature pyramid that suits its size.")
    .input("rois", DType::Float32, "A row of image, left, top, right and bottom for each.")
    .with(declare_distributing)
    .plan(plan_distribute)
    .cpu(run_distribute)
    .not_differentiable();

using Both = std::pair<Collecting, Distributing>;

Both plan_both(PlanContext& c) { return {Collecting(c), Distributing(c, 1)}; }

void run_both(RunContext& c, const Both& plan) {
  const Rois rois = plan.first.best(c);
  plan.second.write(c, rois);  // First, since it may refuse them.
  write_rois(c, 0, rois);
}

OPREG_OPERATOR(CollectAndDistributeFpnRpnProposals)
    .doc("CollectRpnProposals, then DistributeFpnProposals.")
    .with(declare_collecting)
    .with(declare_distributing)
    .plan(plan_both)
    .cpu(run_both)
    .not_differentiable();

template <int Data>
RowSelection plan_permutation(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(Data, 1).shape;
  c.expect_shape(1 - Data, {shape[0]});
  c.set_output(0, c.input(Data));
  return {1, shape[0], shape.product_from(1), shape[0]};
}

void run_permutation(RunContext& c, const RowSelection& rows) {
  gather_rows(c.input(0).dtype(), c.output(0).raw(), c.input(0).raw(),
              c.checked_indices(1, rows.rows), rows);
}

// It adds, since nothing stops a row from being named twice.
void run_permutation_gradient(RunContext& c, const RowSelection& rows) {
  const Indices indices = c.checked_indices(0, rows.rows);
  Tensor& dx = c.output(0);
  clear_elements(dx.dtype(), dx.raw(), dx.size());
  scatter_rows(dx.dtype(), ScatterMode::Add, dx.raw(), c.input(1).raw(), indices, rows);
}

OPREG_OPERATOR(BatchPermutation)
    .doc("Reorders the rows of X.")
    .input("X", kFloats, "[rows, ...].")
    .input("indices", kIndices, "For each row of Y, one of X.")
    .output("Y", "X[indices].")
    .plan(plan_permutation<0>)
    .cpu(run_permutation)
    .gradient("BatchPermutationGradient", {"indices", "dY"}, {"dX"});

OPREG_OPERATOR(BatchPermutationGradient)
    .doc("The gradient of BatchPermutation.")
    .input("indices", kIndices, "For each row of Y, one of X.")
    .input("dY", kFloats, "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .plan(plan_permutation<1>)
    .cpu(run_permutation_gradient)
    .gradient("BatchPermutation", {"ddX", "indices"}, {"ddY"});

}  // namespace
}  // namespace opreg::detection
