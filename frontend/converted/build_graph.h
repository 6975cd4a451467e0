#pragma once

#include "frontend/converted/graph_file.h"

namespace partita::converted {

// The graph for `tokens`, which is [batch, sequence]. A parameter trains if the file lets it and a
// gradient reaches it. Throws InputError, which does not name the file.
Graph BuildGraph(const GraphFile& file, const Shape& tokens, const ModelOptions& options);

}  // namespace partita::converted
