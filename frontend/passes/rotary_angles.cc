// A model computes its rotary tables as the cosine and the sine of positions times frequencies.
// RotaryAt needs only those frequencies.

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "frontend/model.h"
#include "frontend/passes/constants.h"
#include "frontend/passes/rules.h"
#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

constexpr int kMaxDepth = 24;
// A Concat of a value with itself would otherwise double the work at each level.
constexpr int kMaxSteps = 256;

// A tensor whose elements are amplitude * function(the token's position * a constant).
struct Waves {
  Value positions;
  Value frequencies;        // Those constants, in the tensor's shape for a single token.
  std::array<int, 2> axes;  // Of the batch and the sequence; kNone for one of extent 1.
  std::string function;     // Empty for the angles themselves.
  double amplitude = 1;
};

Shape ForOneToken(Shape shape, const Waves& waves) {
  for (const int axis : waves.axes) {
    if (axis != kNone) shape[axis] = 1;
  }
  return shape;
}

// The axis of `to` that is the same run of elements as `axis` of `from`, or kNone.
int AxisAfterReshape(const Shape& from, int axis, const Shape& to) {
  const int64_t outer =
      std::accumulate(from.begin(), from.begin() + axis, int64_t{1}, std::multiplies());
  int64_t before = 1;
  for (int d = 0; d < std::ssize(to); before *= to[d++]) {
    if (before == outer && to[d] == from[axis]) return d;
  }
  return kNone;
}

class WaveFinder {
 public:
  explicit WaveFinder(Rewriter& rewriter) : rewriter_(rewriter) {}

  std::optional<Waves> Of(Value value, int depth = kMaxDepth) {
    if (value.tensor().kind == TensorKind::kInput && value.tensor().name == kPositionsInput) {
      const Array one = Array::FromDoubles({1, 1}, {1}, DType::kFloat32);
      return Waves{value,
                   value.builder().Constant(one),
                   {value.dim(0) > 1 ? 0 : kNone, value.dim(1) > 1 ? 1 : kNone}};
    }
    const std::optional<Site> site = ProducerOf(value);
    if (!site || depth == 0 || ++steps_ > kMaxSteps) return std::nullopt;
    const std::string& op = site->op;
    if (op == "Transpose" || op == "Concat" || op == "Slice" || op == "Split")
      return TokenByToken(*site, value, depth - 1);
    if (op == "Reshape" || op == "Expand") return Reshaped(*site, depth - 1);
    if (!IsFloat(value.dtype())) return std::nullopt;
    if (op == "Cast") return Of(site->inputs[0], depth - 1);
    if (const std::optional<Scaled> scaled = OuterScale(value)) {
      std::optional<Waves> waves = Of(scaled->base, depth - 1);
      if (waves && waves->function.empty())
        waves->frequencies = waves->frequencies * scaled->factor;
      if (waves && !waves->function.empty()) waves->amplitude *= scaled->factor;
      return waves;
    }
    if (op == "Mul" || op == "MatMul") return TokenByToken(*site, value, depth - 1);
    if (op != "Cos" && op != "Sin") return std::nullopt;
    std::optional<Waves> waves = Of(site->inputs[0], depth - 1);
    if (!waves || !waves->function.empty()) return std::nullopt;
    waves->function = op;
    return waves;
  }

 private:
  std::optional<Waves> Reshaped(const Site& site, int depth) {
    std::optional<Waves> waves = Of(site.inputs[0], depth);
    if (!waves) return std::nullopt;
    const Shape from = site.inputs[0].shape();
    const Shape to = site.outputs[0].shape();
    const bool expands = site.op == "Expand";
    for (int& axis : waves->axes) {
      if (axis == kNone) continue;
      axis = expands ? axis + std::ssize(to) - std::ssize(from) : AxisAfterReshape(from, axis, to);
      if (axis == kNone) return std::nullopt;
    }
    const Shape shape = ForOneToken(to, *waves);
    waves->frequencies =
        expands ? Expand(waves->frequencies, shape) : Reshape(waves->frequencies, shape);
    return waves;
  }

  // An operator that does the same for each token, which its factors show. It either moves waves
  // of one kind, or multiplies angles by a constant.
  std::optional<Waves> TokenByToken(const Site& site, Value result, int depth) {
    const Graph& graph = result.builder().graph();
    const Signature signature = InfoOf(site.op).Factors(TypesOf(graph, graph.nodes[site.id]));
    const bool multiplies = site.op == "Mul" || site.op == "MatMul";
    const size_t first = multiplies && IsConstant(Unexpanded(site.inputs[0])) ? 1 : 0;
    std::optional<Waves> waves = Of(site.inputs[first], depth);
    if (!waves || (multiplies && !waves->function.empty())) return std::nullopt;

    std::vector<Signature::Dim> token_dims;
    for (const int axis : waves->axes) {
      if (axis != kNone) token_dims.push_back(signature.inputs[first][axis]);
    }
    std::vector<Value> inputs;
    for (size_t i = 0; i < site.inputs.size(); ++i) {
      inputs.push_back(i == first   ? waves->frequencies
                       : multiplies ? AtOneToken(site.inputs[i], signature.inputs[i], token_dims)
                                    : FrequenciesLike(*waves, site.inputs[i], depth));
      if (!inputs.back()) return std::nullopt;
    }
    const auto output =
        std::ranges::find(site.outputs, result.id(), &Value::id) - site.outputs.begin();
    const Signature::Operand& dims = signature.outputs[output];
    for (int& axis : waves->axes) {
      if (axis == kNone) continue;
      const Signature::Dim& dim = signature.inputs[first][axis];
      if (dim.size() != 1 || signature.factors[dim[0]].kind != FactorKind::kSplittable ||
          std::ranges::count(dims, dim) != 1) {
        return std::nullopt;
      }
      axis = std::ranges::find(dims, dim) - dims.begin();
    }
    waves->frequencies = rewriter_.Reapply(site, inputs)[output];
    return waves;
  }

  // Empty unless `value` is a constant that is the same for all tokens.
  static Value AtOneToken(Value value, const Signature::Operand& dims,
                          const std::vector<Signature::Dim>& token_dims) {
    const Value source = Unexpanded(value);
    if (!IsConstant(source)) return {};
    Shape shape = value.shape();
    for (int d = 0; d < value.rank(); ++d) {
      if (std::ranges::count(token_dims, dims[d]) == 0) continue;
      if (source.dim(d) != 1) return {};
      shape[d] = 1;
    }
    return Expand(source, shape);
  }

  Value FrequenciesLike(const Waves& waves, Value value, int depth) {
    const std::optional<Waves> other = Of(value, depth);
    const bool is_alike = other && other->axes == waves.axes && other->function == waves.function &&
                          other->amplitude == waves.amplitude;
    return is_alike ? other->frequencies : Value();
  }

  Rewriter& rewriter_;
  int steps_ = 0;
};

// One for each element of a head. Empty if they differ from head to head.
std::vector<double> FrequenciesOf(const Waves& waves) {
  const std::optional<Array> all = EvaluateConstant(waves.frequencies, kMaxFoldedElements);
  if (!all) return {};
  const Array compact = Compacted(*all);
  const bool is_vector = compact.size() == compact.shape().back();
  return is_vector ? compact.ToDoubles() : std::vector<double>();
}

}  // namespace

Replacement RecognizeRotaryAngles(Rewriter& rewriter, const Site& site) {
  if (site.op != "Rotary" || site.inputs[0].rank() != 4) return {};
  const Value x = site.inputs[0];
  const std::optional<Waves> cosine = WaveFinder(rewriter).Of(site.inputs[1]);
  const std::optional<Waves> sine = WaveFinder(rewriter).Of(site.inputs[2]);
  if (!cosine || !sine || cosine->function != "Cos" || sine->function != "Sin" ||
      cosine->axes != sine->axes || cosine->amplitude != sine->amplitude) {
    return {};
  }
  const auto [batch, sequence] = cosine->axes;
  if ((batch != 0 && batch != kNone) || (sequence != 1 && sequence != 2)) return {};

  std::vector<double> frequencies = FrequenciesOf(*cosine);
  if (frequencies.empty() || frequencies != FrequenciesOf(*sine)) return {};
  frequencies.resize(x.dim(3), frequencies[0]);
  const int64_t pairs = x.dim(3) / 2;
  if (!std::equal(frequencies.begin(), frequencies.begin() + pairs, frequencies.begin() + pairs))
    return {};
  frequencies.resize(pairs);

  GraphBuilder& builder = x.builder();
  const std::vector<int64_t> order = {0, sequence, 3 - sequence, 3};
  const Value heads = Transpose(x, order);
  const Value table = builder.Constant(Array::FromDoubles({pairs}, frequencies, DType::kFloat32));
  return {Transpose(builder.Apply("RotaryAt", {heads, cosine->positions, table},
                                  {{"amplitude", cosine->amplitude}}),
                    order)};
}

}  // namespace partita::frontend
