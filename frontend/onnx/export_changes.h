#pragma once

#include <string>
#include <vector>

#include "frontend/onnx/roles.h"

namespace partita::frontend {

// Where the export makes the model train differently from its PyTorch original, and how to export
// instead.
struct ExportChanges {
  std::vector<std::string> folds;     // The file proves these.
  std::vector<std::string> warnings;  // These may be what the original does too.
};

// `stored` says what trains, as a fold into a frozen tensor changes nothing.
ExportChanges FindExportChanges(const OnnxModel& model, const Verdicts& verdicts,
                                const std::vector<StoredTensorNote>& stored);

// Whether the exporter's notes say that the tensor has the elements of `origin`, in some order.
bool IsOnlyRearranged(const OnnxTensor& tensor, const std::string& origin);

}  // namespace partita::frontend
