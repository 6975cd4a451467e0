#include "ops_info/fused/parts.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "graph/error.h"
#include "ops_info/fp8/description.h"
#include "ops_info/fused/formula.h"

namespace partita {
namespace {

using enum ScalarOp;

class Composer {
 public:
  explicit Composer(const Call& call) : call(call), parts_{call.inputs} {
    parts_.operands.insert(parts_.operands.end(), call.outputs.begin(), call.outputs.end());
  }

  int Output(int index) const { return call.inputs.size() + index; }
  int Temporary(TensorType type) {
    parts_.operands.push_back(std::move(type));
    return parts_.operands.size() - 1;
  }
  TensorType TypeOf(int operand) const { return parts_.operands[operand]; }

  void Add(Parts::Part part) { parts_.parts.push_back(std::move(part)); }

  // On whole operands, in their own shapes.
  Call& Run(std::string op, Attributes attributes, std::vector<int> reads,
            std::vector<int> writes) {
    OpTypes types{std::move(attributes)};
    for (const int operand : reads) types.inputs.push_back(TypeOf(operand));
    for (const int operand : writes) types.outputs.push_back(TypeOf(operand));
    Add({WholeCall(std::move(op), std::move(types)), std::move(reads), std::move(writes)});
    return std::get<Call>(parts_.parts.back().action);
  }

  // Each operand fills the formula's shape, or else one row of it.
  void Run(Formula formula, const std::vector<int>& values, std::vector<int> reads,
           std::vector<int> writes) {
    std::vector<TensorType> inputs;
    for (const int operand : reads) {
      const int64_t count = NumElements(TypeOf(operand).shape);
      inputs.push_back({TypeOf(operand).dtype, {count / formula.columns(), formula.columns()}});
    }
    for (size_t i = 0; i < writes.size(); ++i) {
      formula.results.push_back({values[i], TypeOf(writes[i]).dtype});
    }
    Add({FusedCall(formula, std::move(inputs)), std::move(reads), std::move(writes)});
  }

  void Sum(int a, int b, int result) {
    Formula formula{{1, NumElements(TypeOf(a).shape)}, 2};
    const int sum = formula.Apply(kAdd, {0, 1});
    Run(formula, {sum}, {a, b}, {result});
  }

  void Cast(int from, int to) {
    Run("Cast", {{"to", static_cast<int>(TypeOf(to).dtype)}}, {from}, {to});
  }

  int Widened(int operand) {
    if (!IsHalf(TypeOf(operand).dtype)) return operand;
    const int wide = Temporary({DType::kFloat32, TypeOf(operand).shape});
    Cast(operand, wide);
    return wide;
  }

  // Copies between `narrow` and the columns of `wide` from `first` on, both seen as `rows` rows.
  void CopyColumns(int wide, int narrow, int64_t rows, int64_t first, bool into_wide) {
    const int64_t pitch = NumElements(TypeOf(wide).shape) / rows;
    const int64_t columns = NumElements(TypeOf(narrow).shape) / rows;
    if (into_wide) {
      Add({StridedCopy{{rows, columns}, 0, {columns, 1}, first, {pitch, 1}}, {narrow}, {wide}});
    } else {
      Add({StridedCopy{{rows, columns}, first, {pitch, 1}, 0, {columns, 1}}, {wide}, {narrow}});
    }
  }

  Parts Finish() && { return std::move(parts_); }

  const Call& call;

 private:
  Parts parts_;
};

std::vector<int> Range(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

void ComposeMatMul(Composer& c) {
  const Attributes& attributes = c.call.attributes;
  const TensorType& y = c.call.outputs[0];
  const bool has_bias = attributes.Flag("has_bias");
  const bool has_addend = attributes.Flag("has_addend");
  const int product = has_addend || attributes.Flag("wide")
                          ? c.Temporary({c.call.inputs[0].dtype, y.shape})
                          : c.Output(0);
  c.Run("MatMul", {{"equation", attributes.String("equation")}}, {0, 1}, {product});

  std::vector<int> reads = Range(1, c.call.inputs.size() - 1);
  reads[0] = product;
  const int64_t columns = NumElements(has_bias ? c.call.inputs[2].shape : y.shape);
  Formula formula{{NumElements(y.shape) / columns, columns}, static_cast<int>(reads.size())};
  int sum = 0;
  int next = 1;
  if (has_bias) sum = formula.Apply(kAdd, {sum, next++});
  if (has_addend) sum = formula.Apply(kAdd, {sum, next++});
  if (sum == 0) sum = formula.Add({Formula::Instruction::Kind::kCopy, {0}});
  int result = sum;
  if (const std::optional<ScalarOp> activation = ScalarOpNamed(attributes.String("activation"))) {
    result = formula.Apply(*activation,
                           next < formula.inputs ? std::vector{sum, next} : std::vector{sum});
  }
  c.Run(formula, {result, sum}, reads, Range(c.Output(0), c.call.outputs.size()));
}

void ComposeFp8MatMul(Composer& c) {
  const Call wide = fp8::WidenedCall(c.call);
  const auto [a, b] = fp8::Product(c.call.attributes);
  std::vector<int> reads = {c.Temporary(wide.inputs[0]), c.Temporary(wide.inputs[1])};
  c.Add({fp8::DequantizeCall(a), {0, 1}, {reads[0]}});
  c.Add({fp8::DequantizeCall(b), {2, 3}, {reads[1]}});
  for (int i = fp8::Product::kFactorInputs; i < std::ssize(c.call.inputs); ++i) reads.push_back(i);
  c.Add({wide, reads, Range(c.Output(0), c.call.outputs.size())});
}

void ComposeQuantize(Composer& c) {
  const Call formula = FusedCall(FormulaOf(c.call.attributes), c.call.inputs);
  const Shape& copies = c.call.attributes.Ints("copies");
  std::vector<int> results;
  std::vector<Parts::Part> quantizers;
  int next = c.Output(0);
  for (size_t r = 0; r < copies.size(); ++r) {
    results.push_back((copies[r] & fp8::kAsItIs) != 0 ? next++ : c.Temporary(formula.outputs[r]));
    if (copies[r] == fp8::kAsItIs) continue;
    Call call = fp8::QuantizeCall(fp8::MatrixOf(c.call.attributes), copies[r] & ~fp8::kAsItIs);
    const int count = call.outputs.size();
    quantizers.push_back({std::move(call), {results[r]}, Range(next, count)});
    next += count;
  }
  c.Add({formula, Range(0, c.call.inputs.size()), results});
  for (Parts::Part& part : quantizers) c.Add(std::move(part));
}

void ComposeAttention(Composer& c) {
  const Call plain = UnpackedAttention(c.call);
  const int64_t rows = plain.inputs[0].shape[0] * plain.inputs[0].shape[1];
  const auto temporaries = [&] {
    return std::vector{c.Temporary(plain.inputs[0]), c.Temporary(plain.inputs[1]),
                       c.Temporary(plain.inputs[2])};
  };
  const auto copy = [&](int packed, const std::vector<int>& separate, bool pack) {
    int64_t first = 0;
    for (int i = 0; i < 3; ++i) {
      c.CopyColumns(packed, separate[i], rows, first, pack);
      first += NumElements(plain.inputs[i].shape) / rows;
    }
  };
  std::vector<int> reads = temporaries();
  copy(0, reads, /*pack=*/false);
  for (int i = 1; i < std::ssize(c.call.inputs); ++i) reads.push_back(i);
  if (plain.op == "Attention") return c.Add({plain, reads, {c.Output(0), c.Output(1)}});
  std::vector<int> writes = temporaries();
  if (c.call.outputs.size() > 1) writes.push_back(c.Output(1));
  c.Add({plain, reads, writes});
  copy(c.Output(0), writes, /*pack=*/true);
}

void ComposeLayerNorm(Composer& c) {
  c.Sum(0, 1, c.Output(0));
  std::vector<int> reads = Range(1, c.call.inputs.size() - 1);
  reads[0] = c.Output(0);
  c.Run("LayerNorm", c.call.attributes, reads, {c.Output(1)});
}

void ComposeNormStatistics(Composer& c) {
  const bool adds = c.call.inputs.size() == 2;
  if (adds) c.Sum(0, 1, c.Output(0));
  const Shape& shape = c.call.inputs[0].shape;
  const TensorType& column = c.call.outputs.back();
  const auto constant = [](Formula& formula, double value) {
    return formula.Add({.kind = Formula::Instruction::Kind::kConstant, .constant = value});
  };
  const auto sums_of = [&](int operand) {
    const int sums = c.Temporary(column);
    c.Run("ReduceSum", {{"axes", Shape{1}}, {"wide", 1}}, {operand}, {sums});
    return sums;
  };

  std::vector<int> reads = {adds ? c.Output(0) : 0};
  std::vector<TensorType> types = {c.call.inputs[0]};
  const int inverse_deviation = c.Output(adds ? 1 : 0);
  const bool centres = !c.call.attributes.Flag("rms");
  if (centres) {
    Formula formula{{1, shape[0]}, 1};
    const int mean = formula.Apply(kDiv, {0, constant(formula, shape[1])});
    c.Run(formula, {mean}, {sums_of(reads[0])}, {inverse_deviation + 1});
    reads.push_back(inverse_deviation + 1);
    types.push_back(column);
  }
  Formula square{shape, static_cast<int>(reads.size())};
  const int deviation = centres ? square.Apply(kSub, {0, 1}) : 0;
  square.results = {{square.Apply(kMul, {deviation, deviation})}};
  const int squares = c.Temporary({DType::kFloat32, shape});
  c.Add({FusedCall(square, std::move(types)), reads, {squares}});

  Formula root{{1, shape[0]}, 1};
  const int variance = root.Apply(kDiv, {0, constant(root, shape[1])});
  const int epsilon = constant(root, c.call.attributes.Float("epsilon"));
  const int inverse = root.Apply(kRsqrt, {root.Apply(kAdd, {variance, epsilon})});
  c.Run(root, {inverse}, {sums_of(squares)}, {inverse_deviation});
}

void ComposeLayerNormGrad(Composer& c) {
  const int dx = c.Temporary(c.call.outputs[0]);
  c.Run("LayerNormGrad", c.call.attributes, {0, 1, 2}, {dx, c.Output(1), c.Output(2)});
  c.Sum(dx, 3, c.Output(0));
}

void ComposeCrossEntropy(Composer& c) {
  TensorType unpadded = c.call.inputs[0];
  unpadded.shape.back() = c.call.attributes.Int("classes");
  const TensorType& row = c.call.inputs[2];
  const int64_t rows = NumElements(row.shape);
  const bool padded = unpadded != c.call.inputs[0];
  const int logits = padded ? c.Temporary(unpadded) : 0;
  if (padded) c.CopyColumns(0, logits, rows, 0, /*into_wide=*/false);

  const int shift = c.Temporary(row);
  TensorType kept = row;
  kept.shape.push_back(1);
  const Attributes over_classes = {{"axes", Shape{std::ssize(row.shape)}}, {"wide", 1}};
  c.Add({WholeCall("ReduceMax", {over_classes, {unpadded}, {kept}}), {logits}, {shift}});
  c.Run("CrossEntropySums", c.call.attributes, {logits, 1, shift}, {c.Output(1), c.Output(2)});

  const std::vector<int> slopes = {c.Temporary(row), c.Temporary(row)};
  Formula formula{{1, rows}, 2};
  const std::vector<int> values = {formula.Apply(kDiv, {0, 1}), formula.Apply(kNeg, {0})};
  c.Run(formula, values, {2, c.Output(1)}, slopes);
  c.Run("CrossEntropyGrad", c.call.attributes, {logits, 1, shift, slopes[0], slopes[1]},
        {padded ? logits : c.Output(0)});
  if (!padded) return;
  c.Add({Parts::Zeroes(), {}, {c.Output(0)}});
  c.CopyColumns(c.Output(0), logits, rows, 0, /*into_wide=*/true);
}

void ComposeUpdate(Composer& c) {
  const UpdateOperands operands(c.call.attributes);
  for (int p = 0; p < operands.Parameters(c.call.inputs.size()); ++p) {
    std::vector<int> reads = Range(operands.FirstInput(p), operands.state);
    reads.insert(reads.end(), {c.Widened(reads.back() + 1), 0, 1});
    const int weight = c.Output(operands.FirstOutput(p));
    c.Run(c.call.attributes.String("rule"), c.call.attributes, reads,
          Range(weight, operands.state));
    if (operands.copy) c.Cast(weight, weight + operands.state);
  }
}

void ComposeSquares(Composer& c) {
  for (int i = 1; i < std::ssize(c.call.inputs); ++i) {
    c.Run("AddSquares", {}, {i == 1 ? 0 : c.Output(0), c.Widened(i)}, {c.Output(0)});
  }
}

void ComposeGatherGrad(Composer& c) {
  const int table = c.Temporary({c.call.inputs[1].dtype, c.call.outputs[0].shape});
  Call& plain = c.Run("GatherGrad", c.call.attributes, {1, 2}, {table});
  plain.input_shards = {c.call.input_shards[1], c.call.input_shards[2]};
  plain.output_shards = c.call.output_shards;
  c.Sum(0, table, c.Output(0));
}

void ComposeMoments(Composer& c) {
  const TensorType& vector = c.call.outputs[0];
  const int64_t channels = vector.shape[0];
  const TensorType x{c.call.inputs[0].dtype,
                     {NumElements(c.call.inputs[0].shape) / channels, channels}};
  const Attributes over_rows = {{"axes", Shape{0}}, {"wide", 1}};
  c.Add({WholeCall("ReduceSum", {over_rows, {x}, {{vector.dtype, {1, channels}}}}),
         {0},
         {c.Output(0)}});
  const int mean = c.Temporary(vector);
  Formula formula{{1, channels}, 1};
  const int count = formula.Add(
      {.kind = Formula::Instruction::Kind::kConstant, .constant = static_cast<double>(x.shape[0])});
  const int quotient = formula.Apply(kDiv, {0, count});
  c.Run(formula, {quotient}, {c.Output(0)}, {mean});
  c.Add({WholeCall("SquaredDeviation", {{}, {x, vector}, {vector}}), {0, mean}, {c.Output(1)}});
}

struct Recipe {
  std::string_view op;
  void (*compose)(Composer&);
};

constexpr Recipe kRecipes[] = {
    {"AddLayerNorm", ComposeLayerNorm},
    {"AddLayerNormGrad", ComposeLayerNormGrad},
    {"AttentionPacked", ComposeAttention},
    {"AttentionPackedGrad", ComposeAttention},
    {"BatchMoments", ComposeMoments},
    {"FusedCrossEntropy", ComposeCrossEntropy},
    {"FusedMatMul", ComposeMatMul},
    {"FusedSquares", ComposeSquares},
    {"FusedUpdate", ComposeUpdate},
    {"GatherGradInto", ComposeGatherGrad},
    {"Fp8MatMul", ComposeFp8MatMul},
    {"FusedQuantize", ComposeQuantize},
    {"NormStatistics", ComposeNormStatistics},
};

}  // namespace

bool HasParts(std::string_view op) { return std::ranges::count(kRecipes, op, &Recipe::op) > 0; }

Parts PartsOf(const Call& call) {
  PARTITA_CHECK(HasParts(call.op));
  Composer composer(call);
  std::ranges::find(kRecipes, call.op, &Recipe::op)->compose(composer);
  return std::move(composer).Finish();
}

Call UnpackedAttention(const Call& call) {
  const bool forward = call.op == "AttentionPacked";
  TensorType query = call.inputs[0];
  TensorType key = query;
  query.shape[2] = call.attributes.Int("query_heads");
  key.shape[2] = (key.shape[2] - query.shape[2]) / 2;
  // Only the queries' place in the whole matters, and they lie as the result does.
  const std::vector<Shard> shards = {forward ? call.output_shards[0] : call.input_shards[1],
                                     Shard::Whole(key.shape), Shard::Whole(key.shape)};
  const auto unpack = [&](std::vector<TensorType>& types, std::vector<Shard>& their_shards) {
    types.insert(types.erase(types.begin()), {query, key, key});
    their_shards.insert(their_shards.erase(their_shards.begin()), shards.begin(), shards.end());
  };
  Call plain = call;
  plain.op = forward ? "Attention" : "AttentionGrad";
  unpack(plain.inputs, plain.input_shards);
  if (!forward) unpack(plain.outputs, plain.output_shards);
  return plain;
}

UpdateOperands::UpdateOperands(const Attributes& attributes)
    : state(attributes.String("rule") == "AdamWUpdate" ? 3
            : attributes.Flag("has_velocity")          ? 2
                                                       : 1) {
  if (attributes.Has("copy_to")) copy = static_cast<DType>(attributes.Int("copy_to"));
}

}  // namespace partita
