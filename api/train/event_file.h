#pragma once

#include <cstdint>
#include <fstream>
#include <string>

#include "api/train/step_figures.h"

namespace partita {

// A run's figures, for TensorBoard.
class EventFile {
 public:
  // In `folder`, and of this process alone.
  static std::string NewPathIn(const std::string& folder);

  // It supersedes what the folder's older files hold from `first_step` on. Throws InputError.
  EventFile(std::string path, int64_t first_step);

  void Add(int64_t step, const Figures& figures);

 private:
  void WriteRecord(const std::string& event);

  std::string path_;
  std::ofstream file_;
};

}  // namespace partita
