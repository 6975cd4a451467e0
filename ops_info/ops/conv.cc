// A convolution relates x [N, ..., G*C], w [G*O, C, ...] and y [N, ..., G*O]. Conv, ConvGradInput
// and ConvGradWeight each compute one of the three from the other two.

#include <algorithm>
#include <array>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/channel_order.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"
#include "ops_info/ops/window.h"

namespace partita {
namespace {

enum Role : uint8_t { kX, kW, kY };

// The shapes of x, w and y, with channels first.
struct ConvShapes : std::array<Shape, 3> {
  int64_t groups() const { return at(kX)[1] / at(kW)[1]; }
  int64_t group_inputs() const { return at(kW)[1]; }
  int64_t group_outputs() const { return at(kW)[0] / groups(); }
  int64_t SpatialSize(Role role) const { return NumElements(SpatialOf(at(role))); }
};

// The shape of y. Throws InputError if `x` and `w` do not go together.
Shape OutputShape(const Attributes& attributes, const Shape& x, const Shape& w) {
  if (x.size() != w.size() || x[1] == 0 || w[1] == 0 || x[1] % w[1] != 0 ||
      w[0] % (x[1] / w[1]) != 0) {
    throw InputError("the weight {} does not suit the input {}", ToString(w), ToString(x));
  }
  return WithSpatial(x[0], w[0], WindowPositions(WindowOf(attributes), SpatialOf(x), SpatialOf(w)));
}

int64_t CheckedGroups(const Attributes& attributes, int64_t channels) {
  const int64_t groups = attributes.Int("groups");
  if (groups < 1 || channels < 1 || channels % groups != 0) {
    throw InputError("{} channels do not make {} groups", channels, groups);
  }
  return groups;
}

Value InputGradient(Value dy, Value w, const Window& window, int64_t groups, const Shape& spatial) {
  Attributes attributes = ToAttributes(window);
  attributes.Set("groups", groups);
  attributes.Set("spatial", spatial);
  return dy.builder().Apply("ConvGradInput", {dy, w}, attributes);
}

Value WeightGradient(Value dy, Value x, const Window& window, const Shape& w) {
  Attributes attributes = ToAttributes(window);
  attributes.Set("groups", x.dim(-1) / w[1]);
  attributes.Set("kernel", SpatialOf(w));
  return dy.builder().Apply("ConvGradWeight", {dy, x}, attributes);
}

class ConvolutionInfo : public OpInfo {
 public:
  // The roles of the two inputs and of the output.
  explicit ConvolutionInfo(std::array<Role, 3> roles) : roles_(roles) {}

  Signature Factors(const OpTypes& types) const override {
    const ConvShapes shapes = ShapesOf(types);
    Signature signature;
    const int n = signature.Add("n", shapes[kX][0]);
    const int c = signature.Add("c", shapes.group_inputs());
    const int o = signature.Add("o", shapes.group_outputs());
    Signature::Dim in = {c};
    Signature::Dim out = {o};
    if (shapes.groups() > 1) {
      const int g = signature.Add("g", shapes.groups());
      in = {g, c};
      out = {g, o};
    }
    std::array<Signature::Operand, 3> dims = {{{{n}, in}, {out, {c}}, {{n}, out}}};
    for (const auto& [role, prefix] : {std::pair(kX, "x"), {kW, "k"}, {kY, "y"}}) {
      for (const Signature::Dim& dim : AddWholeDims(signature, SpatialOf(shapes[role]), prefix)) {
        dims[role].push_back(dim);
      }
      if (role != kW) dims[role] = ChannelsLast(dims[role]);
    }
    signature.inputs = {dims[roles_[0]], dims[roles_[1]]};
    signature.outputs = {dims[roles_[2]]};
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    const ConvShapes shapes = ShapesOf(types);
    const double groups = shapes.groups();
    const int64_t positions = shapes[kY][0] * shapes.SpatialSize(kY);
    const int64_t patch = shapes.group_inputs() * shapes.SpatialSize(kW);
    const int64_t outputs = shapes.group_outputs();
    const std::array<Work::Products, 3> computing = {{{groups, positions, patch, outputs},
                                                      {groups, outputs, patch, positions},
                                                      {groups, positions, outputs, patch}}};
    return {2 * groups * positions * patch * outputs, OperandBytes(types), computing[roles_[2]]};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const ConvShapes shapes = ShapesOf(call);
    const std::vector<Tap> taps =
        TapsOf(WindowOf(call.attributes), SpatialOf(shapes[kX]), SpatialOf(shapes[kW]));
    const std::array steps = {shapes[kX][1], int64_t{1}, shapes[kY][1]};  // Between positions.
    const std::array members = {&Tap::input, &Tap::kernel, &Tap::output};
    const auto at = [&](const Tap& tap, Role role) { return tap.*members[role] * steps[role]; };
    std::vector<std::array<int64_t, 3>> offsets;
    offsets.reserve(taps.size());
    for (const Tap& tap : taps) {
      offsets.push_back({at(tap, roles_[0]), at(tap, roles_[1]), at(tap, roles_[2])});
    }
    const std::array sizes = {shapes.SpatialSize(kX), shapes.SpatialSize(kW),
                              shapes.SpatialSize(kY)};
    for (int64_t n = 0; n < shapes[kX][0]; ++n) {
      for (int64_t o = 0; o < shapes[kY][1]; ++o) {
        for (int64_t c = 0; c < shapes.group_inputs(); ++c) {
          const int64_t channel = o / shapes.group_outputs() * shapes.group_inputs() + c;
          const std::array starts = {n * sizes[kX] * steps[kX] + channel,
                                     (o * shapes[kW][1] + c) * sizes[kW],
                                     n * sizes[kY] * steps[kY] + o};
          const double* a = inputs[0].values<double>().data() + starts[roles_[0]];
          const double* b = inputs[1].values<double>().data() + starts[roles_[1]];
          double* result = outputs[0].values<double>().data() + starts[roles_[2]];
          for (const auto& [in_a, in_b, in_result] : offsets)
            result[in_result] += a[in_a] * b[in_b];
        }
      }
    }
  }

  std::vector<Sample> Samples() const override {
    struct Case {
      Shape x, w;
      Window window;
    };
    const std::vector<Case> cases = {
        {{2, 4, 5, 4}, {6, 2, 3, 2}, {{2, 1}, {1, 2}, {1, 0}, {2, 1}}},
        {{3, 3, 5, 5}, {4, 3, 3, 3}, {{1, 1}, {1, 1}, {1, 1}, {1, 1}}},
        {{2, 3, 6, 5}, {3, 1, 3, 3}, {{2, 2}, {1, 1}, {1, 1}, {1, 1}}},
        {{2, 5, 4, 4}, {3, 5, 1, 1}, {{2, 2}, {1, 1}, {0, 0}, {0, 0}}},
        {{2, 2, 11}, {4, 1, 3}, {{3}, {2}, {0}, {1}}},
        {{1, 2, 4}, {3, 2, 2}, {{1}, {1}, {3}, {2}}},
        {{2, 2, 3, 4, 3}, {3, 2, 2, 3, 1}, {{1, 2, 1}, {2, 1, 1}, {1, 1, 0}, {0, 1, 0}}}};
    std::vector<Sample> samples;
    for (const auto& [x, w, window] : cases) {
      Attributes attributes = ToAttributes(window);
      const std::array shapes = {ChannelsLast(x), w, ChannelsLast(OutputShape(attributes, x, w))};
      if (roles_[2] != kY) attributes.Set("groups", x[1] / w[1]);
      if (roles_[2] == kX) attributes.Set("spatial", SpatialOf(x));
      if (roles_[2] == kW) attributes.Set("kernel", SpatialOf(w));
      samples.push_back({{Floats(shapes[roles_[0]]), Floats(shapes[roles_[1]])}, attributes});
    }
    return samples;
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return Autocast::kLow;
  }
  KernelFamily Family() const override { return KernelFamily::kConvolution; }

  // Winograd's algorithm gives 3x3 windows over many channels another speed altogether.
  std::optional<std::string_view> SpeedClass(const OpTypes& types) const override {
    constexpr int64_t kManyChannels = 32;
    constexpr std::array<std::string_view, 3> kComputing = {"ConvGradInput3x3", "ConvGradWeight3x3",
                                                            "Conv3x3"};
    const Shape& w = (roles_[2] == kW ? types.outputs[0] : types.inputs[1]).shape;
    const Shape ones = {1, 1};
    if (types.attributes.Ints("strides") != ones || types.attributes.Ints("dilations") != ones ||
        w[2] != 3 || w[3] != 3 || std::min(w[0], w[1]) < kManyChannels) {
      return std::nullopt;
    }
    return kComputing[roles_[2]];
  }

 protected:
  static void CheckOperands(const std::vector<TensorType>& inputs) {
    ExpectCount(inputs, 2);
    ExpectImage(inputs[0], "the first input");
    ExpectImage(inputs[1], "the second input");
    ExpectDType(inputs[1], inputs[0].dtype, "the second input");
  }

 private:
  ConvShapes ShapesOf(const OpTypes& types) const {
    ConvShapes shapes;
    shapes[roles_[0]] = types.inputs[0].shape;
    shapes[roles_[1]] = types.inputs[1].shape;
    shapes[roles_[2]] = types.outputs[0].shape;
    for (const Role image : {kX, kY}) shapes[image] = ChannelsFirst(shapes[image]);
    return shapes;
  }

  std::array<Role, 3> roles_;
};

class ConvInfo : public ConvolutionInfo {
 public:
  ConvInfo() : ConvolutionInfo({kX, kW, kY}) {}

  std::string_view Summary() const override {
    return "A convolution in one to three dimensions, with groups.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    CheckOperands(inputs);
    const Shape y = OutputShape(attributes, ChannelsFirst(inputs[0].shape), inputs[1].shape);
    return {{inputs[0].dtype, ChannelsLast(y)}};
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value x = backward.inputs[0];
    const Value w = backward.inputs[1];
    const Value dy = backward.output_gradients[0];
    const Window window = WindowOf(backward.attributes);
    return {backward.wanted[0] ? InputGradient(dy, w, window, x.dim(-1) / w.dim(1),
                                               SpatialOf(ChannelsFirst(x.shape())))
                               : Value(),
            backward.wanted[1] ? WeightGradient(dy, x, window, w.shape()) : Value()};
  }
};

class ConvGradInputInfo : public ConvolutionInfo {
 public:
  ConvGradInputInfo() : ConvolutionInfo({kY, kW, kX}) {}

  std::string_view Summary() const override {
    return "The gradient of Conv's input, which is also the transposed convolution.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    CheckOperands(inputs);
    const TensorType y = ChannelsFirst(inputs[0]);
    const Shape& w = inputs[1].shape;
    const Shape x =
        WithSpatial(y.shape[0], CheckedGroups(attributes, w[0]) * w[1], attributes.Ints("spatial"));
    ExpectType(y, {y.dtype, OutputShape(attributes, x, w)}, "the first input");
    return {{y.dtype, ChannelsLast(x)}};
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const Value w = backward.inputs[1];
    const Value dx = backward.output_gradients[0];
    const Window window = WindowOf(backward.attributes);
    return {
        backward.wanted[0] ? dx.builder().Apply("Conv", {dx, w}, ToAttributes(window)) : Value(),
        backward.wanted[1] ? WeightGradient(backward.inputs[0], dx, window, w.shape()) : Value()};
  }
};

class ConvGradWeightInfo : public ConvolutionInfo {
 public:
  ConvGradWeightInfo() : ConvolutionInfo({kY, kX, kW}) {}

  std::string_view Summary() const override { return "The gradient of Conv's weight."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    CheckOperands(inputs);
    const TensorType y = ChannelsFirst(inputs[0]);
    const Shape x = ChannelsFirst(inputs[1].shape);
    const Shape w =
        WithSpatial(y.shape[1], x[1] / CheckedGroups(attributes, x[1]), attributes.Ints("kernel"));
    ExpectType(y, {y.dtype, OutputShape(attributes, x, w)}, "dy");
    return {{y.dtype, w}};
  }
};

const bool kConvRegistered = RegisterOp(ops::kConv, std::make_unique<ConvInfo>());
const bool kConvGradInputRegistered =
    RegisterOp("ConvGradInput", std::make_unique<ConvGradInputInfo>());
const bool kConvGradWeightRegistered =
    RegisterOp(ops::kConvGradWeight, std::make_unique<ConvGradWeightInfo>());

}  // namespace

Value Conv(Value x, Value weight, const Window& window) {
  return ChannelsFirst(x.builder().Apply("Conv", {ChannelsLast(x), weight}, ToAttributes(window)));
}

Value ConvTranspose(Value x, Value weight, const Window& window, int64_t groups,
                    const Shape& output_spatial) {
  return ChannelsFirst(InputGradient(ChannelsLast(x), weight, window, groups, output_spatial));
}

}  // namespace partita
