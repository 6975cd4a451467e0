#pragma once

// The first release imported some models otherwise, and what it stored names their parameters and
// operators. docs/formats.md lists the differences.

#include <optional>
#include <string>
#include <vector>

#include "api/job.h"

namespace partita {

// That release's default learning rate, for fine-tuning too.
inline constexpr double kFirstReleaseRate = 1e-3;

// The job as that release built it.
JobOptions AsFirstRelease(JobOptions options);

bool HasFirstParameters(const JobOptions& options);
// The first output then goes to the loss as it is, and micro-batches each have their own counts.
bool HasFirstLoss(const JobOptions& options);

// For a run that the first release began: gives the job that release's parameters where they
// differ, and its loss where today's would refuse the job. Returns what to tell the user.
std::vector<std::string> KeepFirstRelease(JobOptions& options, std::optional<int> microbatches);

}  // namespace partita
