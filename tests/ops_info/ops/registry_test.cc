// What must hold for every registered operator, on each of its samples.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "ops_info/fused/formula.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/scalar_functions.h"
#include "tests/ops_info/ops/function_checks.h"
#include "tests/support/arrays.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

// Registration is over only when the tests start, so each test has its own loop.
template <typename Check>
void ForEachSample(DType float_type, const Check& check) {
  for (const std::string& op : RegisteredOps()) {
    for (const Sample& original : InfoOf(op).Samples()) {
      const Sample sample = WithFloatType(op, original, float_type).value_or(original);
      const Call call = CallOf(op, sample);
      SCOPED_TRACE(Describe(call));
      check(InfoOf(op), call, RandomInputs(op, sample));
    }
  }
}

// Those that only gradients and the optimizer use.
bool IsBackwardOnly(const std::string& op) {
  const std::set<std::string> others = {"AddInto", "AddSquares", "BatchNormSums", "ConvGradWeight",
                                        "FusedSquares"};
  return op.ends_with("Grad") || op.ends_with("Update") || others.contains(op);
}

// The second output of each of these only serves its gradient.
size_t DifferentiableOutputs(const Call& call) {
  return call.op == "Attention" || call.op == "Experts" ? 1 : call.outputs.size();
}

TEST(Registry, EveryOperatorHasSamplesAndASummary) {
  ASSERT_THAT(RegisteredOps(), testing::Contains("MatMul"));
  for (const std::string& op : RegisteredOps()) {
    EXPECT_FALSE(InfoOf(op).Samples().empty()) << op;
    EXPECT_THAT(InfoOf(op).Summary(), testing::EndsWith(".")) << op;
  }
}

TEST(Registry, HoldsEveryScalarFunction) {
#define EXPECT_REGISTERED(name)                           \
  EXPECT_THAT(RegisteredOps(), testing::Contains(#name)); \
  EXPECT_EQ(ScalarOpNamed(#name), ScalarOp::k##name);
  PARTITA_SCALAR_OPS(EXPECT_REGISTERED)
  EXPECT_EQ(ScalarOpNamed("Where"), std::nullopt);
}

void ExpectDimsMultiply(const Signature& signature, const std::vector<Signature::Operand>& operands,
                        const std::vector<TensorType>& types, std::set<int>& used) {
  ASSERT_EQ(operands.size(), types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    Shape shape;
    std::set<int> in_operand;
    for (const Signature::Dim& dim : operands[i]) {
      shape.push_back(1);
      for (const int f : dim) {
        const Factor& factor = signature.factors.at(f);
        shape.back() *= factor.size;
        EXPECT_TRUE(in_operand.insert(f).second) << factor.name << " is twice in one operand";
        EXPECT_TRUE(factor.kind != FactorKind::kContiguous || dim.size() == 1) << factor.name;
        used.insert(f);
      }
    }
    EXPECT_EQ(shape, types[i].shape);
  }
}

TEST(Registry, SignaturesAreWellFormed) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, const Call& call, const auto&) {
    const Signature signature = info.Factors(call);
    std::set<int> used;
    ExpectDimsMultiply(signature, signature.inputs, call.inputs, used);
    ExpectDimsMultiply(signature, signature.outputs, call.outputs, used);
    std::set<std::string> names;
    for (const Factor& factor : signature.factors) names.insert(factor.name);
    EXPECT_EQ(used.size(), signature.factors.size());
    EXPECT_EQ(names.size(), signature.factors.size());
  });
}

bool HasFactor(const Signature::Operand& operand, int factor) {
  return std::ranges::any_of(operand,
                             [&](const auto& dim) { return std::ranges::count(dim, factor) > 0; });
}

void Combine(Reduction reduction, const Array& total, const Array& part) {
  ASSERT_NE(total.dtype(), DType::kBool) << "booleans cannot be partial";
  VisitWide(total, [&]<typename T>(T) {
    for (int64_t i = 0; i < total.size(); ++i) {
      T& a = total.values<T>()[i];
      const T b = part.values<T>()[i];
      a = reduction == Reduction::kSum   ? a + b
          : reduction == Reduction::kMax ? std::max(a, b)
                                         : std::min(a, b);
    }
  });
}

// Evaluates each rank's call, and puts the results together.
std::vector<Array> EvaluateSplit(const Call& whole, const std::vector<Array>& inputs, int factor,
                                 int ranks) {
  const Signature signature = InfoOf(whole.op).Factors(whole);
  std::vector<Array> results;
  for (const TensorType& type : whole.outputs) results.emplace_back(type.dtype, type.shape);
  bool first = true;
  for (const Call& local : SplitCall(whole, factor, ranks)) {
    const std::vector<Array> parts = EvaluateReference(local, LocalInputs(local, inputs));
    for (size_t i = 0; i < parts.size(); ++i) {
      if (first || HasFactor(signature.outputs[i], factor)) {
        InsertShard(parts[i], local.output_shards[i], results[i]);
      } else {
        Combine(signature.reduction, results[i], parts[i]);
      }
    }
    first = false;
  }
  return results;
}

TEST(Registry, SplittingAFactorKeepsTheResult) {
  ForEachSample(DType::kFloat64, [](const OpInfo& info, const Call& call, const auto& inputs) {
    const std::vector<Array> expected = EvaluateReference(call, inputs);
    const std::vector<Factor> factors = info.Factors(call).factors;
    for (int f = 0; f < std::ssize(factors); ++f) {
      if (factors[f].kind == FactorKind::kWhole) continue;
      for (const int ranks : {2, 3, 4}) {
        const std::vector<Array> results = EvaluateSplit(call, inputs, f, ranks);
        for (size_t i = 0; i < results.size(); ++i) {
          EXPECT_TRUE(ArraysNear(results[i], expected[i], 1e-12))
              << "output " << i << ", " << factors[f].name << " over " << ranks;
        }
      }
    }
  });
}

TEST(Registry, GradientsMatchFiniteDifferences) {
  ForEachSample(DType::kFloat64, [](const OpInfo& info, const Call& call, const auto& inputs) {
    if (IsBackwardOnly(call.op) || call.outputs[0].dtype != DType::kFloat64) return;
    std::vector<int> skipped;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (!info.Differentiable(i)) skipped.push_back(i);
    }
    // Each output alone, so that the others' gradients are empty; then all of them.
    const size_t count = DifferentiableOutputs(call);
    for (size_t chosen = 0; chosen < (count > 1 ? count + 1 : 1); ++chosen) {
      const auto function = [&](const Values& x) {
        Values outputs = x[0].builder().ApplyMany(call.op, x, call.attributes);
        if (chosen < count) return outputs[chosen];
        for (Value& output : outputs) output = Reshape(output, {NumElements(output.shape())});
        return Concat(outputs, 0);
      };
      ExpectGradientsMatchDifferences(function, inputs, skipped);
    }
  });
}

// Calls check(builder, input, its gradient) for each input that a gradient can reach, when no other
// input wants one.
template <typename Check>
void ForEachLoneGradient(const OpInfo& info, const Call& call, const Check& check) {
  if (IsBackwardOnly(call.op) || !IsFloat(call.outputs[0].dtype)) return;
  for (int wanted = 0; wanted < std::ssize(call.inputs); ++wanted) {
    if (!IsFloat(call.inputs[wanted].dtype) || !info.Differentiable(wanted)) continue;
    SCOPED_TRACE(fmt::format("the gradient of input {}", wanted));
    GraphBuilder builder;
    const auto leaf = [&](const TensorType& type) {
      return builder.Input(std::to_string(builder.graph().tensors.size()), type.dtype, type.shape);
    };
    Backward backward{.attributes = call.attributes,
                      .wanted = std::vector<bool>(call.inputs.size())};
    backward.wanted[wanted] = true;
    for (const TensorType& type : call.inputs) backward.inputs.push_back(leaf(type));
    for (const TensorType& type : call.outputs) backward.outputs.push_back(leaf(type));
    backward.output_gradients.resize(call.outputs.size());
    for (size_t i = 0; i < DifferentiableOutputs(call); ++i)
      backward.output_gradients[i] = leaf(call.outputs[i]);
    const Values gradients = info.Gradient(backward);
    ASSERT_EQ(gradients.size(), call.inputs.size());
    if (gradients[wanted]) check(builder, backward.inputs[wanted], gradients[wanted]);
  }
}

TEST(Registry, GradientsHaveTheirInputsTypes) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    ForEachSample(dtype, [](const OpInfo& info, const Call& call, const auto&) {
      ForEachLoneGradient(info, call, [](GraphBuilder&, Value input, Value gradient) {
        EXPECT_EQ(ToString(gradient.tensor().type()), ToString(input.tensor().type()));
      });
    });
  }
}

// Every node that a gradient adds is run, so only work on a mere vector may go unused.
TEST(Registry, GradientsComputeOnlyWhatIsWanted) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, const Call& call, const auto&) {
    ForEachLoneGradient(info, call, [](GraphBuilder& builder, Value, Value gradient) {
      builder.Output(gradient);
      const Graph& graph = builder.graph();
      const Graph needed = Pruned(graph);
      for (const Node& node : graph.nodes) {
        if (std::ranges::count(needed.nodes, node.name, &Node::name) > 0) continue;
        for (const TensorId t : node.inputs)
          EXPECT_LE(graph.tensors[t].shape.size(), 1) << node.name;
      }
    });
  });
}

TEST(Registry, TakesTheTypesThatMixedPrecisionChooses) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, Call call, const auto&) {
    for (int i = 0; i < std::ssize(call.inputs); ++i) {
      DType& dtype = call.inputs[i].dtype;
      if (dtype == DType::kFloat32 && info.AutocastOf(call.attributes, i) != Autocast::kHigh)
        dtype = DType::kBFloat16;
    }
    EXPECT_NO_THROW(info.Infer(call.attributes, call.inputs));
  });
}

TEST(Registry, WorkIsSane) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, const Call& call, const auto&) {
    const Work work = info.WorkOf(call);
    EXPECT_GE(work.flops, 0);
    const bool writes_all = !info.IsView() && call.op != "GatherGradInto";
    EXPECT_GE(work.bytes, writes_all ? OperandBytes({.outputs = call.outputs}) : 0);
    if (const auto& products = work.products) {
      EXPECT_DOUBLE_EQ(work.flops, 2 * products->count * products->m * products->n * products->k);
    }
  });
}

TEST(Registry, TheWorkOfAFamilyIsProducts) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, const Call& call, const auto&) {
    if (info.Family() == KernelFamily::kOther) return;
    const std::optional<Work::Products> products = info.WorkOf(call).products;
    ASSERT_TRUE(products.has_value());
    EXPECT_EQ(products->style == Work::Products::Style::kFusedAttention,
              info.Family() == KernelFamily::kAttention);
  });
}

TEST(Registry, AFormulaGivesWhatTheReferenceDoes) {
  std::set<std::string> checked;
  ForEachSample(DType::kFloat32, [&](const OpInfo& info, const Call& call,
                                     const std::vector<Array>& inputs) {
    std::optional<Formula> formula = info.AsFormula(call);
    if (!formula) return;
    if (formula->shape.empty()) formula->shape = {1};
    std::vector<Array> broadcastable = inputs;
    std::vector<TensorType> types = call.inputs;
    const auto holds = [](DType dtype) {
      return dtype == DType::kBool || AccumulatorOf(dtype) == DType::kFloat32;
    };
    for (int i = 0; i < formula->inputs; ++i) {
      if (!holds(types[i].dtype)) return;
      Shape& shape = types[i].shape;
      shape.insert(shape.begin(), formula->shape.size() - shape.size(), 1);
      broadcastable[i] = inputs[i].Reshaped(shape);
    }
    const Shape& output = call.outputs[0].shape;
    const bool sums_columns = NumElements(output) == formula->columns() && !output.empty() &&
                              output.back() == formula->columns();
    if (!holds(call.outputs[0].dtype) || (formula->results[0].summed && !sums_columns)) return;

    const std::vector<Array> expected = EvaluateReference(call, inputs);
    const std::vector<Array> actual = EvaluateReference(FusedCall(*formula, types), broadcastable);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(ArraysNear(actual[i].Reshaped(expected[i].shape()), expected[i],
                             ToleranceOf(expected[i].dtype())));
    }
    checked.insert(call.op);
  });
  EXPECT_THAT(checked, testing::IsSupersetOf({"Add", "BatchNorm", "BatchNormSums", "Cast",
                                              "Dropout", "ReduceSum", "Where"}));
}

// Back ends leave outputs uninitialised, so the parts must cover them unless zeroes come first.
TEST(Registry, MovementsWriteEachElementOnce) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, const Call& call, const auto&) {
    const std::optional<Movement> movement = info.Moves(call);
    if (!movement) return;
    std::vector<std::vector<int>> writes;
    for (const TensorType& type : call.outputs) writes.emplace_back(NumElements(type.shape));
    for (const Movement::Part& part : movement->parts) {
      EXPECT_THAT(part.copy.target_strides, testing::Each(testing::Gt(0)));
      ForEachOffset<1>(part.copy.extents, {part.copy.target_strides}, [&](int64_t, const auto& at) {
        ++writes[part.output].at(part.copy.target_offset + at[0]);
      });
    }
    const auto allowed = testing::AnyOf(1, movement->zero_first ? 0 : 1);
    EXPECT_THAT(writes, testing::Each(testing::Each(allowed)));
  });
}

// Whatever is wrong with the inputs, the answer is InputError or types that have a signature.
TEST(Registry, DamagedInputsAreRefusedOrServed) {
  ForEachSample(DType::kFloat32, [](const OpInfo& info, const Call& call, const auto&) {
    std::vector<std::vector<TensorType>> damaged = {{},
                                                    {call.inputs.begin(), call.inputs.end() - 1}};
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const auto copy = [&]() -> TensorType& { return damaged.emplace_back(call.inputs)[i]; };
      copy().dtype = DType::kBool;
      copy().shape = {};
      copy().shape.push_back(2);
      for (size_t d = 0; d < call.inputs[i].shape.size(); ++d) {
        copy().shape[d] = 0;
        copy().shape[d] += 1;
      }
    }
    for (const std::vector<TensorType>& inputs : damaged) {
      OpTypes types{call.attributes, inputs};
      try {
        types.outputs = info.Infer(call.attributes, inputs);
      } catch (const InputError&) {
        continue;
      }
      const Signature signature = info.Factors(types);
      std::set<int> used;
      ExpectDimsMultiply(signature, signature.inputs, types.inputs, used);
      ExpectDimsMultiply(signature, signature.outputs, types.outputs, used);
    }
  });
}

}  // namespace
}  // namespace partita
