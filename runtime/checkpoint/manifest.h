#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"

namespace partita {

using Manifest = proto::Checkpoint;

// A checkpoint whose files are not as they were written. An older one may still serve.
class DamagedCheckpoint : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The name in a checkpoint's files of a parameter's weights, which are slot 0, or of a moment.
std::string StoredName(const std::string& parameter, int slot);

// The record of a file that has been written to `folder`.
Manifest::File DescribeFile(const std::string& folder, const std::string& name);

void AddSetting(const std::string& name, const std::vector<std::string>& values,
                Manifest& manifest);

void WriteManifest(const std::string& folder, Manifest manifest);

// An older version gets the fields that it lacks, as far as they follow from its own. Throws
// InputError if it is of a newer version, and DamagedCheckpoint for any other fault.
Manifest ReadManifest(const std::string& folder);

}  // namespace partita
