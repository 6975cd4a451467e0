#pragma once

#include <onnx/onnx_pb.h>

namespace partita::frontend {

// Replaces each call of a local function by its body. Throws InputError, before it builds
// anything, if the result would pass the limits on nodes or bytes.
void InlineFunctions(onnx::ModelProto& model);

}  // namespace partita::frontend
