#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <optional>
#include <string>

#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

struct ByteRange {
  int64_t offset = 0;
  int64_t size = 0;
};

// Where the values of a tensor of the file at `path` are. Throws InputError, naming the tensor.
OnnxTensor TensorFromProto(const onnx::TensorProto& proto, const std::string& path,
                           std::optional<ByteRange> skipped = std::nullopt);

}  // namespace partita::frontend
