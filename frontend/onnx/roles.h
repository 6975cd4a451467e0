#pragma once

// What each initializer is for, as far as the file itself tells.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

enum class Role : uint8_t {
  kParameter,  // The exporter or the user says so.
  kPresumedParameter,
  kFrozen,  // A parameter that does not train. Unlike a constant, it is read shard by shard.
  kStatistic,
  kConstant,
};

inline constexpr const char* kBiasOfFoldedBatchNorm = "the bias of a folded BatchNorm";

struct Verdict {
  Role role = Role::kConstant;
  std::string reason;
  // The PyTorch parameters that it stands for, which exporters may have renamed or merged.
  std::vector<std::string> origins;

  void MakeStatistic() {
    role = Role::kStatistic;
    reason = "a running statistic of BatchNorm";
  }
};

// For each float initializer that has elements, by name.
using Verdicts = std::map<std::string, Verdict>;

Verdicts JudgeInitializers(const OnnxModel& model, const ModelOptions& options);

// `patterns`, and the name of each initializer whose origin one of them matches.
std::vector<std::string> WithRenamedMatches(const std::vector<std::string>& patterns,
                                            const Verdicts& verdicts);

}  // namespace partita::frontend
