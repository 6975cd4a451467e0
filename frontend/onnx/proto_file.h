#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

struct ByteRange {
  int64_t offset = 0;
  int64_t size = 0;
};

// An ONNX file, parsed without the bytes of its large initializers.
struct ProtoFile {
  std::string path;
  onnx::ModelProto model;
  // For each initializer, where its raw_data lies, if that was left out.
  std::vector<std::optional<ByteRange>> skipped;
};

// Throws InputError, naming the file, if it is not an ONNX model.
ProtoFile ReadProtoFile(const std::string& path);

// Where the values of a tensor of the file at `path` are. Throws InputError, naming the tensor.
OnnxTensor TensorFromProto(const onnx::TensorProto& proto, const std::string& path,
                           std::optional<ByteRange> skipped = std::nullopt);

}  // namespace partita::frontend
