#pragma once

#include <onnx/onnx_pb.h>

#include <optional>
#include <string>
#include <vector>

#include "frontend/onnx/tensor_proto.h"

namespace partita::frontend {

// An ONNX file, parsed without the bytes of its large initializers.
struct ProtoFile {
  std::string path;
  onnx::ModelProto model;
  // For each initializer, where its raw_data lies, if that was left out.
  std::vector<std::optional<ByteRange>> skipped;
};

// Throws InputError, naming the file, if it is not an ONNX model.
ProtoFile ReadProtoFile(const std::string& path);

}  // namespace partita::frontend
