#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "api/session.h"
#include "runtime/data/dataset.h"

namespace partita {

using Arrays = std::map<std::string, Array>;

struct DataFiles {
  std::vector<std::string> paths;
  DataOptions options;
};

// What each row of the data must supply: the graph's inputs, with the labels that its loss added.
std::vector<DataField> DataFieldsOf(const Job& job);

// The inputs of the step's graph that stand for `job.batch_counts`, by name, for one batch.
Arrays BatchCountsOf(const Job& job, const Dataset& data, std::span<const int64_t> rows);

// All ranks must call these together.

// The options, with the dimensions that they leave open taken from the data.
RunOptions WithShapesOf(const DataFiles& data, const Ranks& ranks, RunOptions options);
Dataset OpenData(const DataFiles& data, const Session& session);
Dataset OpenData(const Arrays& data, const Session& session);

}  // namespace partita
