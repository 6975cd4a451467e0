#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/session.h"
#include "frontend/model_files.h"
#include "io/output_folder.h"

namespace partita {

// The files that a command reads and writes, collected to refuse an output that would destroy an
// input or another output. An empty path stands for none, and `role` names a file in messages.
//
// All ranks make one and call RequireApart, and errors come as SharedError. Only the first rank
// writes, so only its list counts.
class RunFiles {
 public:
  // Begins with all that the options read, and with their dump for so many devices. It makes the
  // dump's folder, as other outputs may lie in it.
  RunFiles(const Ranks& ranks, const Job& job, const RunOptions& run, int devices);
  // The same, and it holds the session's dump back for WriteDump.
  RunFiles(const Session& session, const RunOptions& run);

  void ReadsData(const std::string& role, const std::vector<std::string>& paths);
  // The output may replace an input that is the same part of a model.
  void Writes(const std::string& role, const std::string& path, ModelPart part = ModelPart::kNone);
  // Other files may lie in that folder, but not in a checkpoint.
  void KeepsCheckpointsIn(const std::string& folder) { checkpoint_folder_ = folder; }

  // The error names both files.
  void RequireApart() const;
  // Whether an output takes the place of the model's weights. All ranks must call it.
  bool ReplacesWeights() const;

  // For when the command can no longer be refused. It involves no other rank.
  void WriteDump() const;

 private:
  struct File {
    std::string role;
    std::string path;
    ModelPart part = ModelPart::kNone;
  };

  struct HeldDump {
    Job job;
    Plan plan;
    Cluster cluster;
    std::string folder;
  };

  void Reads(const std::string& role, const std::string& path, ModelPart part = ModelPart::kNone);
  void ListInputs(const Job& job, const RunOptions& run);
  void PrepareDump(const std::string& folder, int devices);
  std::vector<File> CheckpointFiles() const;
  void RequireOutsideCheckpoints(const File& file) const;
  void CompareAll() const;

  const Ranks& ranks_;
  std::vector<File> inputs_;
  std::vector<File> outputs_;
  std::string checkpoint_folder_;
  std::optional<OutputFolder> dump_folder_;
  std::optional<HeldDump> dump_;
};

// For the session of a command whose RunFiles writes the dump.
RunOptions WithoutDump(RunOptions run);

}  // namespace partita
