#pragma once

// What a job puts in a checkpoint, and what it asks of one.

#include <map>
#include <string>

#include "api/session.h"
#include "runtime/checkpoint/manifest.h"

namespace partita {

// The shards that one rank saves. Each element of each parameter is in those of exactly one rank,
// unless it belongs to the session's base.
using OwnShards = std::map<TensorId, Shard>;

// All ranks must call these two together.
OwnShards FindOwnShards(const Session& session);
// The parts of a manifest that no step changes. It is whole only on the first rank. The session
// must have its base's checksums.
Manifest DescribeJob(const Session& session, const OwnShards& own);

// Writes this rank's weights and moments, one shard at a time. Throws if one that trains is not
// finite.
Manifest::File WriteOwnShards(const Session& session, const OwnShards& own,
                              const std::string& folder);

// Throws InputError, naming the difference, unless the job can go on from this checkpoint.
void RequireSameJob(const Job& job, const Manifest& manifest, const std::string& folder);

}  // namespace partita
