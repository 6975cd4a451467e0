#pragma once

#include <vector>

#include "api/job.h"
#include "runtime/data/dataset.h"

namespace partita {

// What each row of the job's data must hold, with the range of its ids and labels.
std::vector<DataField> DataFieldsOf(const Job& job);

}  // namespace partita
