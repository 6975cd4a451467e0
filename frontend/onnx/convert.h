#pragma once

#include <vector>

#include "frontend/model.h"
#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

// The model for inputs of the given shapes. Unlike LoadOnnx, it does not ask for rows.
Model ConvertOnnx(const OnnxModel& source, const std::vector<Shape>& input_shapes,
                  const ModelOptions& options);

}  // namespace partita::frontend
