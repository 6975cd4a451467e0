#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ops_info/builder.h"
#include "planner/request.h"
#include "planner/result.h"

namespace partita {

// A product with a new weight, in a scope of its name.
Value Dense(Value x, std::string_view name, int64_t outputs);

// Dense layers with Tanh between them, under mse.
StepGraph Perceptron(int64_t batch, const std::vector<int64_t>& widths);

struct TransformerSize {
  int layers = 2;
  int64_t batch = 8;
  int64_t sequence = 128;
  int64_t width = 256;
  int64_t heads = 8;
  int64_t key_heads = 8;
  int64_t vocabulary = 1024;
  bool fused_attention = true;
  double dropout = 0;
  // With experts, all layers but the first `dense_layers` are routed.
  int64_t experts = 0;
  int64_t chosen = 2;
  int64_t expert_width = 256;
  int dense_layers = 0;
};

// In bfloat16.
StepGraph Transformer(const TransformerSize& size);

StepGraph StepOf(GraphBuilder& builder, Value output, LossKind loss,
                 DType precision = DType::kFloat32);

PlanRequest RequestFor(const StepGraph& step, std::string_view preset, int devices);

// The plan under a `--strategy`, which is checked.
PlanResult PlanWith(PlanRequest request, const std::string& strategy);

std::string CutsOfOperator(const StepGraph& step, const Plan& plan, const std::string& name);
int RecomputedBlocks(const StepGraph& step, const Plan& plan);

}  // namespace partita
