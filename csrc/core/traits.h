// What a declaration can tell autodiff, the passes and distributed training about its operator, as
// in `.trait(traits::kUpdateRule, "Adam")`. Python reads them from `schema_of(name).traits`.
#pragma once

#include "core/schema.h"

namespace opreg::traits {

// It pools the rows of each bag, or takes the gradient of that: "sum", "mean" or "weighted_sum".
// With "none", it looks rows up one by one.
inline constexpr Trait kPooling = {"pooling"};

// It gives ids rows in the order in which they come, so processes would not agree on them.
inline constexpr Trait kAssignsRows = {"assigns_rows"};

// Of update rules, all of which `Optimizer` declares.

// The rule's dense, sparse and three fused operators, between commas. One that it lacks is empty.
inline constexpr Trait kRuleForms = {"rule_forms"};
// Its states between spaces, each as PORT:element, pair, row, row_count or tensor.
inline constexpr Trait kRuleStates = {"rule_states"};
// Of a fused form: the one whose bags are weighted.
inline constexpr Trait kWeightedForm = {"weighted_form"};
// Descent passes its rate positive.
inline constexpr Trait kSubtracts = {"subtracts"};
// It drifts with bfloat16 state.
inline constexpr Trait kNeedsFloat32State = {"needs_float32_state"};
// Each row's update depends on the whole gradient.
inline constexpr Trait kTakesNorms = {"takes_norms"};
// It is a form of the update rule that the value names. `Optimizer` declares this.
inline constexpr Trait kUpdateRule = {"update_rule"};

// It combines elements along some axes of its first input, and so mixes samples if the batch lies
// along one of them. The value says which:
//   "all"
//   "axes"           those in the argument `axes`, or from `from_axis` on, or else all
//   "axis"           the one in `axis`, or those in `axes`
//   "from_axis"      from `axis` on, or with `single_axis` that one
//   "front", "back"  the first or the last, or `num_reduce_dim` of them
//   "matrix"         the last two
//   "slice"          those that `starts` and `ends` cut
//   "batch"          the batch's, or those in `axes`; none with `is_test`
//   "like"           those that the second input lacks
//   "group"          as the argument `over` of GroupSum says
inline constexpr Trait kAlong = {"along"};

// What its last output is, over those axes, if several processes can compute it in parts: a "sum"
// or a "mean", which an argument `average` or `reduction` overrides; a "weighted_mean", over the
// `weights` of each `label` but -1; or the "moments" of SpatialBN.
inline constexpr Trait kStatistic = {"statistic"};

// kAlong is about the input that the value names, all of which meets each row of the first.
inline constexpr Trait kWeights = {"weights"};

// It is the gradient of the operator that the value names, whose record then checks it too. If that
// one has a kStatistic, the last input is the statistic's gradient. An operator that is named in a
// `.gradient(...)` needs no such trait.
inline constexpr Trait kGradientOf = {"gradient_of"};

// An axis of its input is elsewhere in its output. The value is "permute" (by `axes`), "insert" or
// "remove" (the axes in `dims`, or `axis` with `add_axis`), "reshape", or "steps_first" (the batch
// is last but one).
inline constexpr Trait kMovesAxes = {"moves_axes"};

// Of operators that hold nets, which must name every blob that they touch.

// It runs exactly one of the nets that the value lists, between spaces, if all are given.
inline constexpr Trait kBranches = {"branches"};
// It runs its nets any number of times, starting always with the one that the value names.
inline constexpr Trait kLoop = {"loop"};
// Its nets' blobs are its own, unless it lists them. The value has the arguments that name blobs.
inline constexpr Trait kScoped = {"scoped"};

// Of what output 0 is.

// Each element follows from that of the one input at the same place, and has its type.
inline constexpr Trait kPointwise = {"pointwise"};
// Each element follows from the inputs' at the same place, which broadcast by NumPy's rule unless
// the argument `broadcast` is set. The value, if any, is the arithmetic: "+", "-", "*" or "/".
inline constexpr Trait kElementwise = {"elementwise"};
// Made in place, it changes no element of input 0, but at most its shape.
inline constexpr Trait kKeepsValues = {"keeps_values"};
// It equals input 0 if that is the only input and nothing is random, so readers may read that.
inline constexpr Trait kCopies = {"copies"};
// It shares the memory of input 0.
inline constexpr Trait kAliases = {"aliases"};
// Like every output, it is written into the blob's memory if that has the same type and shape.
inline constexpr Trait kFillsOutputs = {"fills_outputs"};
// It is as large as an input that it may overwrite, so working in place needs no new memory.
// kPointwise and kKeepsValues imply this.
inline constexpr Trait kKeepsSize = {"keeps_size"};
// It and input 0 are images, in the layout that the argument `order` names. Any other input that
// is a vector means the same in both layouts.
inline constexpr Trait kOrdered = {"ordered"};

// Of layers.

// It is Conv, under any name.
inline constexpr Trait kConvolution = {"convolution"};
// Each element of input 0 meets as much of the filter as each of the output's does in Conv.
inline constexpr Trait kTransposedConvolution = {"transposed_convolution"};
// Input 1 is packed in blocks of as many output channels as the value says. Input 3 is added to
// the result, which is then clamped.
inline constexpr Trait kPackedLayer = {"packed_layer"};

// It puts `dY` among zeros that are shaped like input 0. The operator that the value names takes
// the same inputs and adds `dY` to input 0 instead, in a time that does not depend on that one's
// size.
inline constexpr Trait kAddedBy = {"added_by"};

// It has Effect::External only if the argument that the value names is set.
inline constexpr Trait kExternalWith = {"external_with"};

// Its gradient rule runs although no gradient arrives.
inline constexpr Trait kStartsGradient = {"starts_gradient"};

}  // namespace opreg::traits
