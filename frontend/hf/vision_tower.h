#pragma once

#include <string>

namespace partita::hf {

// A vision tower does not train, so only a saved folder has one, and only from the config's folder.
// Throws InputError if a save would replace weights that hold a tower by weights that hold none.
void RequireNoTowerLost(const std::string& config_path, const std::string& target, bool is_folder);

}  // namespace partita::hf
