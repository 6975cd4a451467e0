#pragma once

#include <string>

#include "api/planning.h"

namespace partita {

// The plan as one HTML page that needs no network. `request` is MakeRequest's for the job.
std::string ReportPage(const Job& job, const PlanRequest& request, const PlanResult& result);

}  // namespace partita
