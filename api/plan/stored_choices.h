#pragma once

// Reading a job's stored plan and pins. A file that does not fit the job is read, as strictly, for
// the job as the first release built it, and then carried over by name.

#include <cstdint>
#include <string>
#include <vector>

#include "api/planning.h"

namespace partita {

inline constexpr int64_t kMostSettingsBytes = 16 << 20;
inline constexpr int64_t kMostPlanBytes = 256 << 20;

// These throw InputError. If they carry a file over, they add a notice to `notices`, unless that is
// null.
Plan StoredPlan(const Job& job, const std::string& path, int ranks,
                std::vector<std::string>* notices);
Pins PinsOf(const Job& job, const PlanningOptions& options, int ranks,
            std::vector<std::string>* notices);

}  // namespace partita
