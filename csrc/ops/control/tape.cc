// Tapes, on which the nets of If and While leave what their gradients need: a frame for each pass.
//
// They are procedures, since no plan can tell the types on a tape, and since a blob that a branch
// or an earlier pass was to write may have no value yet. An empty tensor then stands for it.
#include "core/operator.h"
#include "core/procedure.h"
#include "core/savable.h"
#include "core/workspace.h"

namespace opreg {
namespace {

using Frame = std::vector<Tensor>;

constexpr const char* kSavedType = "opreg::Tape";

// Every run makes its own, so a checkpoint of a whole workspace holds only that there was one.
struct Tape : SavableObject {
  std::vector<Frame> frames;

  const char* type_name() const override { return "a tape of values for a gradient"; }
  SavedObject save() override { return {kSavedType, {}, {}}; }
};

OPREG_DECLARATIONS {
  object_loaders()[kSavedType] = [](const SavedObject&) -> std::shared_ptr<Object> {
    return std::make_shared<Tape>();
  };
}

// One use of an operator that is a function of its blobs.
class Ports final : public Procedure {
 public:
  Ports(const OperatorContext& c, Workspace& workspace, void (*body)(Ports&))
      : context(c), body_(body) {
    for (const std::string& name : c.spec().inputs) inputs_.push_back(workspace.blob(name));
    for (const std::string& name : c.spec().outputs) outputs_.push_back(workspace.blob(name));
  }

  void run() override {
    for (size_t j = 0; j < outputs_.size(); ++j) {
      if (outputs_[j]->frozen) fail_frozen(context.spec().outputs[j]);
    }
    body_(*this);
  }

  const Tensor& input(int i) const { return inputs_[i]->tensor; }
  Tensor& output(int j) const { return outputs_[j]->tensor; }

  Tensor snapshot(int i) const {
    return input(i).defined() ? input(i).clone() : Tensor(DType::Float32, {0});
  }

  std::vector<Frame>& frames() const {
    auto* tape = dynamic_cast<Tape*>(input(0).object());
    OPREG_CHECK(tape, context.input_name(0), " is not a tape: run the forward pass first");
    return tape->frames;
  }

  template <class T>
  void set_scalar(int j, T value) const {
    output(j) = output(j).recycled(dtype_of<T>, {});
    *output(j).data<T>() = value;
  }

  void set_position(int64_t position) const {
    set_scalar(0, position);
    set_scalar(1, position > 0);
  }

  const OperatorContext context;

 private:
  void (*body_)(Ports&);
  std::vector<std::shared_ptr<Blob>> inputs_, outputs_;
};

template <void (*Body)(Ports&)>
void performs(Schema& schema) {
  schema.effect(Effect::Stateful)
      .procedure([](const OperatorContext& c, Workspace& workspace) -> std::unique_ptr<Procedure> {
        return std::make_unique<Ports>(c, workspace, Body);
      });
}

void tape_input(Schema& schema) { schema.input("tape", DType::Object, "From CreateTape."); }

void position_outputs(Schema& schema) {
  schema.output("position", "How many frames are still to be read, as an int64.")
      .output("more", "Whether any is.");
}

void create(Ports& p) { p.output(0) = Tensor(std::make_shared<Tape>()); }

OPREG_OPERATOR(CreateTape)
    .doc("Starts a tape, on which a branch or a loop keeps the values that its gradient needs.")
    .output("tape", "It has no frames.")
    .with(performs<create>)
    .zero_gradient();

void record(Ports& p) {
  Frame frame;
  frame.reserve(p.context.num_inputs() - 1);
  for (int i = 1; i < p.context.num_inputs(); ++i) frame.push_back(p.snapshot(i));
  p.frames().push_back(std::move(frame));
}

OPREG_OPERATOR(TapeRecord)
    .doc("Adds a frame to a tape.")
    .with(tape_input)
    .variadic_input("values", kAnything, "What the frame holds, copied as by Snapshot.", 0)
    .output("longer", "The tape itself.")
    .require_in_place("tape", "longer")
    .with(performs<record>)
    .not_differentiable();

void rewind(Ports& p) { p.set_position(static_cast<int64_t>(p.frames().size())); }

OPREG_OPERATOR(TapeRewind)
    .doc("Gives the position from which TapeReplay reads a tape's last frame.")
    .with(tape_input)
    .with(position_outputs)
    .with(performs<rewind>)
    .zero_gradient();

void replay(Ports& p) {
  const std::vector<Frame>& frames = p.frames();
  const Tensor& given = p.input(1);
  OPREG_CHECK(given.dtype() == DType::Int64 && given.size() == 1, p.context.input_name(1),
              " must be one int64, got ", given.info());
  const int64_t position = *given.data<int64_t>(), size = frames.size();
  OPREG_CHECK(1 <= position && position <= size, "position ", position, " is outside the tape's ",
              size, " frames");
  const Frame frame = frames[position - 1];  // An output may replace the tape.
  const int count = p.context.num_outputs() - 2;
  OPREG_CHECK(count == static_cast<int>(frame.size()), "the frame holds ", frame.size(),
              " values, not ", count);
  p.set_position(position - 1);
  for (int k = 0; k < count; ++k) p.output(2 + k) = frame[k];
}

OPREG_OPERATOR(TapeReplay)
    .doc("Reads a frame of a tape, and steps back. The tape stays as it is.")
    .with(tape_input)
    .input("from", DType::Int64, "The position that TapeRewind or the last TapeReplay gave.")
    .with(position_outputs)
    .variadic_output("values", "The frame's. They share the tape's memory.", 0)
    .with(performs<replay>);

Tensor joined(const std::vector<Frame>& frames, size_t k, const Tensor& otherwise) {
  std::vector<const Tensor*> parts;
  for (const Frame& frame : frames) {
    OPREG_CHECK(k < frame.size() && kPlain.contains(frame[k].dtype()) && frame[k].rank() > 0,
                "value ", k, " of every frame must be a tensor with rows");
    if (frame[k].shape()[0] > 0) parts.push_back(&frame[k]);
  }
  if (parts.empty()) return otherwise;
  const TensorInfo& first = parts[0]->info();
  DType dtype = first.dtype;
  int64_t rows = 0;
  for (const Tensor* part : parts) {
    OPREG_CHECK(
        part->shape().from(1) == first.shape.from(1) && widened(part->dtype()) == widened(dtype),
        "cannot join ", first, " and ", part->info());
    if (part->dtype() != dtype) dtype = widened(dtype);
    rows += part->shape()[0];
  }
  Tensor whole(dtype, first.shape.with(0, rows));
  auto* next = static_cast<char*>(whole.raw());
  for (const Tensor* part : parts) {
    convert_elements(dtype, next, part->dtype(), part->raw(), part->size());
    next += part->size() * element_size(dtype);
  }
  return whole;
}

void concatenate(Ports& p) {
  const int count = p.context.num_outputs();
  OPREG_CHECK(p.context.num_inputs() == count + 1, "each of the ", count,
              " outputs needs a default, got ", p.context.num_inputs() - 1);
  Frame results;
  for (int k = 0; k < count; ++k) results.push_back(joined(p.frames(), k, p.snapshot(k + 1)));
  for (int k = 0; k < count; ++k) p.output(k) = std::move(results[k]);
}

OPREG_OPERATOR(TapeConcat)
    .doc("Joins each value's rows over all the frames of a tape. Types that differ are widened.")
    .with(tape_input)
    .variadic_input("defaults", kPlain, "For each value, the result if no frame has a row.")
    .variadic_output("joined", "One for each value of a frame.")
    .with(performs<concatenate>);

void snapshot(Ports& p) { p.output(0) = p.snapshot(0); }

OPREG_OPERATOR(Snapshot)
    .doc("Copies a blob that a branch or a loop may not have written.")
    .input("X", kAnything, "It need not have a value.")
    .output("Y", "The value of X, or else an empty float32 vector.")
    .with(performs<snapshot>)
    .gradient("Copy", {"dY"}, {"dX"});

}  // namespace
}  // namespace opreg
