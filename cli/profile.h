#pragma once

#include <string>

#include "api/profile.h"
#include "cli/output.h"

namespace partita {

// Every operator, and the slowest kernels.
std::string ProfileText(const Profile& profile);
Json ProfileJson(const Profile& profile);

}  // namespace partita
