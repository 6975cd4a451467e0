#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "program/program.h"
#include "runtime/backend.h"

namespace partita {

// Owns the kernels of a Program's steps. The steps and the back end must outlive it.
class StepKernels {
 public:
  // Null for a step that needs none, such as traffic. Steps that share a call share its kernel.
  Kernel* Prepare(const Step& step, Backend& backend);

  // The most that any of them needs.
  int64_t workspace_bytes() const { return workspace_bytes_; }

 private:
  Kernel* Keep(std::unique_ptr<Kernel> kernel);

  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::map<const Call*, Kernel*> of_call_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace partita
