#pragma once

#include <onnx/onnx_pb.h>

#include <string>

namespace partita::frontend {

// Parses a ".onnxtxt" file: a model in ONNX's own text syntax. Throws InputError, naming the line.
onnx::ModelProto ReadTextSyntax(const std::string& path);

}  // namespace partita::frontend
