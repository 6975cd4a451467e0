#include "api/calibration/probes.h"

#include <bit>
#include <cmath>
#include <utility>

#include "ops_info/ops/functions.h"

namespace partita {
namespace {

// Builds a model whose weights start at random.
class Network {
 public:
  explicit Network(int64_t data) : data_(data) {}

  Value Floats(Shape shape) { return Input("x", DType::kFloat32, std::move(shape)); }
  Value Ids(std::string name, Shape shape) {
    return Input(std::move(name), DType::kInt64, std::move(shape));
  }
  // More data comes as longer sequences too, as attention's speed depends on their length.
  Value Sequences(int64_t batch, int64_t length) {
    const int64_t longer = std::bit_floor<uint64_t>(std::sqrt(data_));
    return builder_.Input("ids", DType::kInt64, {batch * data_ / longer, length * longer});
  }

  Value Weight(Shape shape, Initialization start) {
    const std::string name = fmt::format("weight{}", model_.initializations.size());
    model_.initializations[name] = start;
    return builder_.Parameter(name, std::move(shape));
  }
  Value Scale(int64_t width) { return Weight({width}, {.mean = 1}); }
  Value Bias(Shape shape) { return Weight(std::move(shape), {.deviation = 0.1}); }

  // Exporters store a weight either way round, and that decides which products are transposed.
  Value Dense(Value x, int64_t outputs) {
    const Value product = MatMul(x, Weight({x.dim(-1), outputs}, Keeping(x.dim(-1))));
    return product + Bias({outputs});
  }
  Value Linear(Value x, int64_t outputs) {
    return Einsum(x.rank() == 2 ? "bi,oi->bo" : "bsi,oi->bso",
                  {x, Weight({outputs, x.dim(-1)}, Keeping(x.dim(-1)))});
  }

  Value Convolution(Value x, int64_t outputs, int64_t side, int64_t stride = 1) {
    const Value kernel = Weight({outputs, x.dim(1), side, side}, Keeping(x.dim(1) * side * side));
    return Conv(x, kernel, {{stride, stride}, {1, 1}, {side / 2, side / 2}, {side / 2, side / 2}});
  }
  Value Normalized(Value x) {
    const Value scale = Scale(x.dim(1));
    return BatchNorm(x, scale, Bias({x.dim(1)}), StatisticsOfBatch(x), kEpsilon, true);
  }
  Value LayerNormed(Value x) {
    const Value scale = Scale(x.dim(-1));
    return LayerNorm(x, scale, Bias({x.dim(-1)}), kEpsilon);
  }
  Value RmsNormed(Value x) { return RmsNorm(x, Scale(x.dim(-1)), kEpsilon); }

  Model Finish(Value output) && {
    builder_.Output(output);
    model_.graph = std::move(builder_).Finish();
    return std::move(model_);
  }

 private:
  static constexpr double kEpsilon = 1e-5;

  static Initialization Keeping(int64_t inputs) { return {.deviation = 1 / std::sqrt(inputs)}; }

  Value Input(std::string name, DType dtype, Shape shape) {
    shape[0] *= data_;
    return builder_.Input(std::move(name), dtype, std::move(shape));
  }

  int64_t data_;
  GraphBuilder builder_;
  Model model_{.path = "a probe"};
};

// Few rows, so that its products and its optimizer wait for memory.
Value ThinPerceptron(Network& net, int64_t size) {
  Value x = net.Floats({12 * size, 160 * size});
  x = Unary("Relu", net.Dense(x, 384 * size));
  x = Unary("Gelu", net.Linear(x, 576 * size));
  x = Unary("Relu", net.Dense(x, 448 * size));
  return net.Dense(x, 10);
}

Value TallPerceptron(Network& net, int64_t size) {
  Value x = net.Floats({160 * size, 96});
  x = Unary("Tanh", net.Dense(x, 192 * size));
  x = Unary("Relu", net.Linear(x, 128 * size));
  x = Unary("Sigmoid", net.Dense(x, 40 * size));
  x = Unary("Relu", net.Dense(x, 256 * size));
  return net.Dense(x, 24 * size);
}

constexpr int64_t kHeadWidth = 64;

Value Heads(Value x) { return Reshape(x, {x.dim(0), x.dim(1), x.dim(2) / kHeadWidth, kHeadWidth}); }

Value Attended(Value query, Value key, Value value) {
  const Value heads = Attention(query, key, value, {1 / std::sqrt(kHeadWidth), /*causal=*/true});
  return Reshape(heads, {heads.dim(0), heads.dim(1), heads.dim(2) * kHeadWidth});
}

Value Tokens(Network& net, int64_t size) {
  const int64_t sequence = 48 * std::lround(std::sqrt(size));
  return net.Sequences(2 * std::lround(std::sqrt(2 * size)), sequence);
}

Value Gpt(Network& net, int64_t size) {
  const int64_t width = kHeadWidth * size;
  const Value ids = Tokens(net, size);
  const Value table = net.Weight({600 * size, width}, {.deviation = 0.02});
  Value x = Gather(table, ids, 0);
  x = Dropout(x + net.Bias({ids.dim(1), width}), 0.1, 0);
  for (int layer = 0; layer < 2; ++layer) {
    const auto parts = Split(net.Dense(net.LayerNormed(x), 3 * width), -1, {width, width, width});
    x = x + net.Dense(Attended(Heads(parts[0]), Heads(parts[1]), Heads(parts[2])), width);
    x = x + net.Dense(Unary("GeluTanh", net.Dense(net.LayerNormed(x), 4 * width)), width);
  }
  return Einsum("bse,ve->bsv", {net.LayerNormed(x), table});
}

Value Llama(Network& net, int64_t size) {
  const int64_t width = kHeadWidth * (size + size / 2);
  const Value ids = Tokens(net, size);
  Value x = Gather(net.Weight({256 * size, width}, {.deviation = 1}), ids, 0);
  const Shape turns = {1, ids.dim(1), 1, kHeadWidth};
  const Array halves =
      Array::FromDoubles(turns, std::vector<double>(NumElements(turns), 0.5), DType::kFloat32);
  const Value angle = x.builder().Constant(halves);
  for (int layer = 0; layer < 2; ++layer) {
    Value normed = net.RmsNormed(x);
    const auto project = [&] { return Heads(net.Linear(normed, width)); };
    const Value query = Rotary(project(), angle, angle);
    const Value key = Rotary(project(), angle, angle);
    x = x + net.Linear(Attended(query, key, project()), width);
    normed = net.RmsNormed(x);
    const Value gate = Unary("Silu", net.Linear(normed, 5 * width / 2));
    x = x + net.Linear(gate * net.Linear(normed, 5 * width / 2), width);
  }
  return net.Linear(net.RmsNormed(x), 256 * size);
}

Value Halved(Value x) { return MaxPool(x, {2, 2}, {{2, 2}, {1, 1}, {0, 0}, {0, 0}}); }

Value ResidualNetwork(Network& net, int64_t size) {
  const int64_t channels = 16 * std::lround(std::sqrt(2 * size));
  Value x = net.Floats({2 * size, 3, 56, 56});
  x = Halved(Unary("Relu", net.Normalized(net.Convolution(x, channels, 3))));
  for (const int64_t stride : {1, 2, 2}) {
    const int64_t outputs = x.dim(1) * stride;
    Value y = Unary("Relu", net.Normalized(net.Convolution(x, outputs, 3, stride)));
    y = net.Normalized(net.Convolution(y, outputs, 3));
    x = Unary("Relu", y + (stride == 1 ? x : net.Convolution(x, outputs, 1, stride)));
  }
  return net.Dense(ReduceMean(x, {2, 3}), 100);
}

Value PlainConvolutions(Network& net, int64_t size) {
  const int64_t channels = 16 * std::lround(std::sqrt(2 * size));
  Value x = net.Floats({size, 3, 48, 48});
  for (const int64_t outputs : {channels, 2 * channels, 3 * channels}) {
    x = net.Convolution(x, outputs, 3);
    x = Halved(Unary("Relu", x + net.Bias({outputs, 1, 1})));
  }
  return net.Dense(Reshape(x, {x.dim(0), NumElements(x.shape()) / x.dim(0)}), 10);
}

Value Tables(Network& net, int64_t size) {
  std::vector<Value> fields;
  for (const int64_t rows : {500, 1500, 4000}) {
    const Value ids = net.Ids(fmt::format("ids{}", rows), {64 * size, 4});
    const Value table = net.Weight({rows * size, 16 * size}, {.deviation = 0.1});
    fields.push_back(ReduceSum(Gather(table, ids, 0), {1}));
  }
  return net.Dense(Unary("Relu", net.Dense(Concat(fields, 1), 64)), 4);
}

// The copies that resharding makes, and the arithmetic that fusion leaves alone.
Value Movements(Network& net, int64_t size) {
  const int64_t width = 192 * size;
  Value x =
      Gather(net.Weight({64, 2 * width}, {.deviation = 1}), net.Ids("ids", {2 * size, 64}), 0);
  const std::vector<Value> halves = Split(x, 2, {width, width});
  x = Concat({Softmax(halves[1], 2), halves[0] * halves[1] - halves[0]}, 2);
  return ReduceMean(Transpose(x, {0, 2, 1}), {2});
}

struct Variant {
  bool fuse = true;
  int microbatches = 1;
  JobOptions::Optimizer optimizer = JobOptions::Optimizer::kAdamW;
};

Probe MakeProbe(std::string name, Value (*build)(Network&, int64_t), DType precision,
                Variant variant = {}) {
  return {std::move(name), [=](ProbeScale scale) {
            RunOptions run{.weights = "random"};
            run.job.load = [=](const ModelOptions&) {
              Network net(scale.data);
              const Value output = build(net, scale.size);
              return std::move(net).Finish(output);
            };
            run.job.precision = precision;
            run.job.fuse = variant.fuse;
            run.job.optimizer = variant.optimizer;
            run.planning.search = {.strategy = {StrategyName::Kind::kData},
                                   .microbatches = variant.microbatches,
                                   .recompute = RecomputePolicy::kNone};
            return run;
          }};
}

}  // namespace

// Traffic may leave any operator unfused, so some probes go without fusion.
std::vector<Probe> Probes(DType precision) {
  constexpr auto kSgd = JobOptions::Optimizer::kSgd;
  return {MakeProbe("thin perceptron", ThinPerceptron, precision),
          MakeProbe("thin perceptron, accumulating", ThinPerceptron, precision, {true, 2, kSgd}),
          MakeProbe("thin perceptron, unfused", ThinPerceptron, precision, {false, 2}),
          MakeProbe("tall perceptron", TallPerceptron, precision),
          MakeProbe("GPT", Gpt, precision),
          MakeProbe("GPT, unfused", Gpt, precision, {false, 2, kSgd}),
          MakeProbe("Llama", Llama, precision),
          MakeProbe("residual network", ResidualNetwork, precision),
          MakeProbe("residual network, unfused", ResidualNetwork, precision, {false}),
          MakeProbe("plain convolutions", PlainConvolutions, precision),
          MakeProbe("tables", Tables, precision),
          MakeProbe("tables, accumulating", Tables, precision, {true, 2}),
          MakeProbe("movements", Movements, precision, {false})};
}

std::vector<Probe> GpuProbes(DType precision) {
  return {MakeProbe("GPT", Gpt, precision), MakeProbe("Llama", Llama, precision)};
}

Probe ProductsProbe(DType precision) {
  return MakeProbe("tall perceptron, " + NameOfPrecision(precision), TallPerceptron, precision);
}

}  // namespace partita
