#include "cli/flags.h"

#include <absl/strings/numbers.h>

#include "api/text.h"

namespace partita {
namespace {

using Words = std::vector<std::string>;

CLI::Option* AddRepeated(CLI::App& command, const std::string& name, Words& target,
                         const std::string& about) {
  return command.add_option(name, target, about)->allow_extra_args(false)->type_name("GLOB");
}

void SetDim(const std::string& setting, ModelOptions& model) {
  const size_t equals = setting.rfind('=');
  int64_t value = 0;
  if (equals == std::string::npos || !absl::SimpleAtoi(setting.substr(equals + 1), &value) ||
      value < 1) {
    throw InputError("--dim: '{}' is not NAME=N with N above 0", setting);
  }
  model.dims[setting.substr(0, equals)] = value;
}

}  // namespace

CLI::Validator Between(double least, double most) {
  return {[=](const std::string& text) {
            double value = 0;
            const bool within = absl::SimpleAtod(text, &value) && value >= least && value <= most;
            return within
                       ? ""
                       : fmt::format("'{}' is not a number from {:g} to {:g}", text, least, most);
          },
          ""};
}

void AddJobFlags(CLI::App& command, JobOptions& job) {
  command
      .add_option_function<std::string>(
          "model", [&](const std::string& path) { job.load = ModelFile(path); },
          "An ONNX file, or a Hugging Face config.json or folder")
      ->required();
  command.option_defaults()->group("Job");
  command
      .add_option("--batch", job.model.batch,
                  "The global batch: the first dimension of every input")
      ->check(Between(1, 1e9));
  command.add_option("--seq", job.model.sequence, "The sequence length")->check(Between(1, 1e9));
  command
      .add_option_function<Words>(
          "--dim",
          [&](const Words& settings) {
            for (const std::string& setting : settings) SetDim(setting, job.model);
          },
          "Another symbolic dimension; repeatable")
      ->allow_extra_args(false)
      ->type_name("NAME=N");
  AddChoice(command, "--loss", job.loss.kind,
            std::map<std::string, LossKind>{{"cross_entropy", LossKind::kCrossEntropy},
                                            {"mse", LossKind::kMse},
                                            {"model", LossKind::kModel}},
            "Between the first output and `labels`; cross_entropy by default");
  AddChoice(command, "--optimizer", job.optimizer,
            std::map<std::string, JobOptions::Optimizer>{{"sgd", JobOptions::Optimizer::kSgd},
                                                         {"adamw", JobOptions::Optimizer::kAdamW}},
            "adamw by default");
  command.add_option("--momentum", job.momentum, "For sgd")->check(Between(0, 1));
  command.add_option("--clip", job.clip, "The largest norm of the gradient")
      ->check(Between(0, kHuge));
  command.add_option("--label-smoothing", job.loss.label_smoothing, "For cross_entropy")
      ->check(Between(0, 1));
  command.add_option(
      "--class-axis", job.class_axis,
      "For cross_entropy: the output's axis of classes, if the graph leaves it open");
  command.add_option("--dropout", job.model.dropout, "Overrides every dropout rate")
      ->check(Between(0, 0.999));
  AddChoice(command, "--precision", job.precision,
            std::map<std::string, DType>{{"fp32", DType::kFloat32},
                                         {"bf16", DType::kBFloat16},
                                         {"fp16", DType::kFloat16},
                                         {"fp64", DType::kFloat64}},
            "fp32 by default; bf16 and fp16 are mixed precision");
  command.add_flag("--tf32", job.tf32, "GPUs may round the factors of fp32 products to TF32");
  command.add_flag("--deterministic", job.deterministic,
                   "GPUs give the same bits in every run, at some cost in speed");
  AddRepeated(command, "--freeze", job.model.freeze, "Parameters that do not train; repeatable");
  AddRepeated(command, "--unfreeze", job.model.unfreeze, "Tensors that do; repeatable");
  command.add_flag("--as-exported", job.model.as_exported,
                   "Train an ONNX file's tensors as they are stored, even folded ones and copies");
  AddRepeated(command, "--no-decay", job.no_decay, "Parameters without weight decay; repeatable");
  command.option_defaults()->group("OPTIONS");
}

void AddPlanningFlags(CLI::App& command, PlanningOptions& planning, JobOptions& job) {
  SearchOptions& search = planning.search;
  command.option_defaults()->group("Planning");
  command.add_option("--cluster", planning.cluster,
                     "A cluster file, or cpu, a100-40gb, a100-80gb or h100");
  command.add_option("--devices", planning.devices, "How many of its devices")
      ->check(Between(1, kMaxDevices));
  command
      .add_option("--network", planning.network_gbit, "The bandwidth out of one node, in Gbit/s")
      ->check(Between(1e-6, kHuge));
  const std::vector<CLI::Option*> of_search = {
      command.add_option_function<std::string>(
          "--strategy", [&](const std::string& text) { search.strategy = ParseStrategy(text); },
          "auto, data, fsdp, grid:dp=4,tp=8,pp=2,cp=1,zero=1,sp=1 or random:SEED"),
      command.add_option("--stages", search.stages, "Pipeline stages")
          ->check(Between(1, kMaxDevices)),
      command
          .add_option("--microbatches", search.microbatches, "Parts of the batch that run in turn")
          ->check(Between(1, kMaxMicrobatches)),
      AddChoice(command, "--schedule", search.schedule,
                std::map<std::string, ScheduleKind>{{"gpipe", ScheduleKind::kGPipe},
                                                    {"1f1b", ScheduleKind::k1F1B},
                                                    {"zero-bubble", ScheduleKind::kZeroBubble}},
                "The pipeline's schedule"),
      command.add_option("--interleave", search.interleave, "Chunks for each stage")
          ->check(Between(1, 1024)),
      AddChoice(command, "--recompute", search.recompute,
                std::map<std::string, RecomputePolicy>{{"auto", RecomputePolicy::kAuto},
                                                       {"none", RecomputePolicy::kNone},
                                                       {"attention", RecomputePolicy::kAttention},
                                                       {"blocks", RecomputePolicy::kBlocks}},
                "What the backward pass computes again"),
      command.add_option("--pins", planning.pins_file,
                         "A file of placements and strategies to keep")};
  command.add_option_function<std::string>(
      "--memory-limit", [&](const std::string& text) { search.memory_limit = ParseByteSize(text); },
      "For each device, such as 900MB or 40GiB");
  command
      .add_option_function<Words>(
          "--without",
          [&](const Words& words) {
            job.model.fuse_attention = std::ranges::count(words, "attention-fusion") == 0;
            job.fuse = std::ranges::count(words, "fusion") == 0;
            planning.overlap = std::ranges::count(words, "overlap") == 0;
          },
          "Optimisations to switch off")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(CLI::IsMember({"attention-fusion", "fusion", "overlap"}, CLI::ignore_case));
  command
      .add_option("--time-limit", search.time_limit_seconds,
                  "Seconds after which the search gives its best so far")
      ->check(Between(0, 1e8));
  CLI::Option* stored =
      command.add_option("--plan", planning.plan_file, "A stored plan, in place of a search");
  for (CLI::Option* option : of_search) stored->excludes(option);
  command.option_defaults()->group("OPTIONS");
}

void AddDeviceFlags(CLI::App& command, DeviceOptions& device) {
  command
      .add_option("--timeout", device.timeout_seconds,
                  "Seconds after which a rank that waits for another ends the job; 1800 by default")
      ->check(Between(0.001, 1e8));
  using Kind = DeviceOptions::Kind;
  AddChoice(command, "--device", device.kind,
            std::map<std::string, Kind>{
                {"auto", Kind::kAuto}, {"cpu", Kind::kCpu}, {"cuda", Kind::kCuda}},
            "By default, GPUs if every rank has one");
  command
      .add_option("--threads", device.threads,
                  "For each rank; by default a node's ranks share its cores")
      ->check(Between(1, 4096));
}

void AddRunFlags(CLI::App& command, RunOptions& run) {
  AddJobFlags(command, run.job);
  AddPlanningFlags(command, run.planning, run.job);
  AddDeviceFlags(command, run.device);
  command.add_option("--seed", run.seed, "Of shuffling, dropout and random weights")
      ->check(Between(0, 0x1p63));
  command.add_option("--dump", run.dump_folder,
                     "A folder for the graph, the plan and the programs as text");
}

void AddDataFlags(CLI::App& command, DataFiles& data, RunOptions& run) {
  command
      .add_option("--data", data.paths, "Safetensors files, or .bin, .npy or .txt files of tokens")
      ->required();
  AddChoice(command, "--token-type", data.options.token_type,
            std::map<std::string, DType>{{"uint8", DType::kUInt8},
                                         {"uint16", DType::kUInt16},
                                         {"uint32", DType::kUInt32},
                                         {"int32", DType::kInt32},
                                         {"int64", DType::kInt64}},
            "Of token files that do not say; uint16 by default");
  using Labels = DataOptions::Labels;
  AddChoice(command, "--labels", data.options.labels,
            std::map<std::string, Labels>{{"shift", Labels::kShift}, {"keep", Labels::kKeep}},
            "Whether a token's target is the next position's label; by default the data shows it");
  command.add_option_function<std::string>(
      "--weights", [&](const std::string& path) { run.weights = run.job.model.weights = path; },
      "A safetensors file in place of the model's weights, or `random`");
}

void AddTraceFlag(CLI::App& command, std::string& path, const std::string& step) {
  command.add_option("--trace", path,
                     "Write a timeline of " + step + " to this file, for Perfetto");
}

void AddJsonFlag(CLI::App& command, bool& json) {
  command.add_flag("--json", json, "Print the result as one JSON object");
}

}  // namespace partita
