#pragma once

// The files that a command reads and writes. Only the rank that writes needs these.

#include <optional>
#include <string>
#include <vector>

#include "api/session.h"
#include "frontend/model_files.h"
#include "io/output_folder.h"

namespace partita {

// Collects a command's files, to refuse an output that would destroy an input or another output.
// An empty path stands for none. `flag` names the file in messages.
class RunFiles {
 public:
  // These two begin with all that the options read.
  RunFiles(const Model& model, const PlanningOptions& planning);
  RunFiles(const Model& model, const RunOptions& run);

  void ReadsData(const std::string& flag, const std::vector<std::string>& paths);
  // The output may replace an input that is the same part of a model.
  void Writes(const std::string& flag, const std::string& path, ModelPart part = ModelPart::kNone);
  void WritesDump(const std::string& folder, int ranks);
  // Other files may lie in that folder, but not in a checkpoint.
  void KeepsCheckpointsIn(const std::string& folder);

  // Throws InputError, naming both files.
  void RequireApart() const;

 private:
  struct File {
    std::string flag;
    std::string path;
    ModelPart part = ModelPart::kNone;
  };

  void Reads(const std::string& flag, const std::string& path, ModelPart part = ModelPart::kNone);
  void RequireOutsideCheckpoints(const File& file) const;

  std::vector<File> inputs_;
  std::vector<File> outputs_;
  std::string checkpoint_folder_;
  std::vector<File> checkpoint_files_;
};

// What --dump writes, held back until the command can no longer be refused. With an empty `folder`
// it does nothing.
class PendingDump {
 public:
  // Throws InputError if the folder cannot be written.
  PendingDump(std::string folder, const Job& job, const Plan& plan, const Cluster& cluster);
  PendingDump(std::string folder, const Session& session)
      : PendingDump(std::move(folder), session.job(), session.plan(), session.cluster()) {}

  void Write() const;

 private:
  struct Subject {
    Job job;
    Plan plan;
    Cluster cluster;
  };

  std::string path_;
  std::optional<OutputFolder> folder_;
  std::optional<Subject> subject_;
};

}  // namespace partita
