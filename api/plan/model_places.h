#pragma once

// Where a model that is not simply a folder of the user's comes from, and where its graph is kept.

#include <string>

#include "frontend/needs_conversion.h"

namespace partita {

// Whether it has the hub's form, OWNER/NAME, and cannot be meant as a path.
bool IsHubName(const std::string& model);

// For ModelOptions::converted_graph: the file in the user's cache that holds the graph of a folder
// that is read-only, or the hub's. Empty for any other, which holds its own.
std::string CachedGraphOf(const std::string& folder);

}  // namespace partita
