// Adds an operator from outside the tree. It then runs eagerly, and trains under any plan.

#include "api/partita.h"

using namespace partita;  // NOLINT(google-build-using-namespace)

template <typename T>
void SumSquaresOfRows(const T* x, T* sums, const Shape& shape) {
  for (int64_t row = 0; row < shape[0]; ++row) {
    sums[row] = 0;
    for (int64_t i = 0; i < shape[1]; ++i, ++x) sums[row] += *x * *x;
  }
}

class RowEnergyInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "The sum of each row's squares."; }

  std::vector<TensorType> Infer(const Attributes&,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectFloat(inputs[0], "the input");
    ExpectRank(inputs[0], 2, "the input");
    return {{inputs[0].dtype, {inputs[0].shape[0], 1}}};
  }

  // (d0 d1) -> (d0 _). The output lacks d1, so ranks that split it hold partial sums.
  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    signature.inputs = {AddDims(signature, types.inputs[0].shape)};
    signature.outputs = {{signature.inputs[0][0], {}}};
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    return {backward.inputs[0] * backward.output_gradients[0] * 2.0};
  }

  void Evaluate(const Call&, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    SumSquaresOfRows(inputs[0].values<double>().data(), outputs[0].values<double>().data(),
                     inputs[0].shape());
  }

  std::vector<Sample> Samples() const override { return {{{Floats({3, 5})}, {}}}; }
};

const bool kRegistered =
    RegisterOp("RowEnergy", std::make_unique<RowEnergyInfo>()) &&
    RegisterCpuKernel("RowEnergy", [](const Call& call, auto inputs, auto outputs) {
      SumSquaresOfRows(static_cast<const float*>(inputs[0]), static_cast<float*>(outputs[0]),
                       call.inputs[0].shape);
    });

bool RunsEagerly() {
  const eager::Devices devices({.gpus = 0});
  const eager::Tensor x(Array::FromDoubles({1, 2}, {3, 4}, DType::kBFloat16));
  const double energy = eager::Apply("RowEnergy", {x}).ToArray().ToDoubles()[0];
  fmt::print("RowEnergy(3, 4) = {}\n", energy);
  return energy == 25 && eager::Check("RowEnergy", {x}).passed();
}

bool TrainsUnderEveryPlan() {
  RunOptions run;
  run.job.load = ModelBuiltBy("energy", [](ModelBuilder& model) {
    const Value x = model.Input("x", DType::kFloat32, {model.batch(), 16});
    const Value hidden = MatMul(x, model.Parameter("w", {16, 32}, {.deviation = 0.1}));
    model.Output(model.Apply("RowEnergy", {hidden}));
  });
  run.job.model.batch = 8;
  run.job.loss.kind = LossKind::kMse;
  run.device.kind = DeviceOptions::Kind::kCpu;

  const Job job = LoadJob(run.job);
  for (const StrategyCost& cost : StrategiesOf(job, "RowEnergy", ChooseCluster({.devices = 4})))
    fmt::print("cut {}: {} bytes of traffic\n", ToString(cost.cuts), cost.traffic_bytes);

  bool passed = false;
  RunLocalWorld(4, [&](World& world) {
    const CheckReport report = Check(Ranks(world), run);
    if (world.rank() != 0) return;
    for (const Verdict& verdict : report.verdicts)
      fmt::print("{}: off by {:.1e} at most\n", verdict.configuration, verdict.worst.error);
    passed = report.passed;
  });
  return passed;
}

int main() { return RunsEagerly() && TrainsUnderEveryPlan() ? 0 : 1; }
