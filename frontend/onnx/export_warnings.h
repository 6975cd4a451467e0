#pragma once

#include <string>
#include <vector>

#include "frontend/onnx/roles.h"

namespace partita::frontend {

// Where the export makes the model train differently from its PyTorch original, and how to export
// instead.
std::vector<std::string> ExportWarnings(const OnnxModel& model, const Verdicts& verdicts);

}  // namespace partita::frontend
