#pragma once

#include <map>
#include <string>

#include "frontend/model.h"
#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

// Where the file shows that an exporter stored one parameter twice, replaces the copy by a node
// that makes it from the other. Gives the copies that it replaced.
std::map<std::string, TiedCopy> TieCopies(OnnxModel& model);

}  // namespace partita::frontend
