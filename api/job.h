#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "frontend/model_builder.h"
#include "ops_info/step/step_graph.h"
#include "program/lower/lowering_options.h"

namespace partita {

// A model, and all about its training that shapes the programs.
struct JobOptions {
  using Optimizer = OptimizerKind;

  // Makes the model, for the dimensions that the job settles. It may be called more than once.
  std::function<Model(const ModelOptions&)> load;
  ModelOptions model;
  LossOptions loss;
  DType precision = DType::kFloat32;
  Optimizer optimizer = Optimizer::kAdamW;
  std::optional<double> momentum;  // By default the optimizer's own.
  double clip = 0;                 // The largest norm of the gradient; 0 is no limit.
  std::vector<std::string> no_decay;
  // As in LoweringOptions.
  bool fuse = true;
  bool tf32 = false;
  bool deterministic = false;
  // For cross-entropy: the first output's axis of classes. By default the graph shows it.
  std::optional<int> class_axis;
  std::string run_file;  // That the options were read from, if any. No output may replace it.
  // For routed experts: the weight of the balancing loss, by default the model's own; and how far
  // each routing bias moves after a step.
  std::optional<double> balance_loss;
  double balance_bias = 0;
  // With a `precision` of bf16: the blocks' products take their factors in FP8. See docs/fp8.md.
  bool fp8 = false;
};

// For JobOptions::load: an ONNX file, or a Hugging Face config or folder.
std::function<Model(const ModelOptions&)> ModelFile(std::string path);
// For JobOptions::load: a model written in C++. `name` stands for it in messages and plans.
std::function<Model(const ModelOptions&)> ModelBuiltBy(std::string name,
                                                       std::function<void(ModelBuilder&)> build);

// What the programs are for.
struct Purpose {
  bool training = true;
  bool store_outputs = false;
  bool store_everything = false;
};

struct Job {
  JobOptions options;
  Model model;
  StepGraph step;
  LoweringOptions lowering;
  int64_t batch = 1;  // See Plan::batch.
  std::vector<std::string> warnings;
  int64_t classes = 0;  // Under cross-entropy.
  // What a model's own loss needs of the whole batch in each micro-batch; see
  // ops_info/step/own_loss.h.
  Graph batch_counts;
};

// The model that `options.load` makes for `model_options`, with any adapters. Throws InputError.
Model LoadAdaptedModel(const JobOptions& options, const ModelOptions& model_options);

// `microbatches` matters only to a model whose rows are coupled, as by BatchNorm: its graph is then
// built for one of them. Throws InputError.
Job LoadJob(const JobOptions& options, const Purpose& purpose = {},
            std::optional<int> microbatches = std::nullopt);

// The one that is given, or else the optimizer's own. Throws InputError if it takes none.
double MomentumOf(const JobOptions& options);

// The weight that is given, or else the model's own.
double BalanceLossOf(const Job& job);

// Throws InputError if training would change other parameters than the model's own, since an
// exporter folded them, unless ModelOptions::as_exported accepts that.
void RequireUnfolded(const Job& job);

// As the settings spell them.
std::string NameOfLoss(LossKind kind);
std::string NameOfPrecision(DType precision);
std::string PrecisionOf(const JobOptions& options);  // It may also be "fp8".

}  // namespace partita
