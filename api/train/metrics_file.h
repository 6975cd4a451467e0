#pragma once

#include <cstdint>
#include <fstream>
#include <string>

#include "api/train/step_figures.h"

namespace partita {

// A line of JSON for each step.
class MetricsFile {
 public:
  // Throws the InputError that opening it would, and changes nothing.
  static void RequireWritable(const std::string& path);

  // It keeps the file's lines up to `steps_done`, for a run that resumes. Throws InputError.
  MetricsFile(std::string path, int64_t steps_done);

  void Add(int64_t step, const Figures& figures);

 private:
  std::string path_;
  std::ofstream file_;
};

}  // namespace partita
