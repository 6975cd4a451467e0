#include "api/session/run_files.h"

#include <filesystem>
#include <map>
#include <utility>

#include "io/file.h"
#include "io/file_identity.h"
#include "runtime/checkpoint/folder.h"

namespace partita {

namespace fs = std::filesystem;

RunFiles::RunFiles(const Model& model, const PlanningOptions& planning) {
  for (const auto& [path, part] : FilesOfModel(model)) Reads("the model's", path, part);
  Reads("--plan", planning.plan_file);
  Reads("--pins", planning.pins_file);
  if (!FindPreset(planning.cluster)) Reads("--cluster", planning.cluster);
}

RunFiles::RunFiles(const Model& model, const RunOptions& run) : RunFiles(model, run.planning) {
  if (run.weights.empty() || run.weights == "random") return;
  for (const auto& [path, part] : FilesOfWeights(run.weights)) Reads("--weights", path, part);
}

void RunFiles::Reads(const std::string& flag, const std::string& path, ModelPart part) {
  if (!path.empty()) inputs_.push_back({flag, path, part});
}

void RunFiles::ReadsData(const std::string& flag, const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    Reads(flag, path);
    if (HasExtension(path, ".bin"))
      Reads("the index of " + flag + ",", fs::path(path).replace_extension(".idx"));
  }
}

void RunFiles::Writes(const std::string& flag, const std::string& path, ModelPart part) {
  if (!path.empty()) outputs_.push_back({flag, path, part});
}

void RunFiles::WritesDump(const std::string& folder, int ranks) {
  if (folder.empty()) return;
  for (const char* name : {"model.txt", "graph.txt", "plan.textproto"})
    Writes("--dump", fs::path(folder) / name);
  for (int rank = 0; rank < ranks; ++rank)
    Writes("--dump", fs::path(folder) / fmt::format("program_{}.txt", rank));
}

void RunFiles::KeepsCheckpointsIn(const std::string& folder) {
  if (folder.empty()) return;
  checkpoint_folder_ = folder;
  // A link may lead to these from anywhere.
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(folder, ignored)) {
    if (!IsCheckpointName(entry.filename())) continue;
    for (const fs::path& file : fs::directory_iterator(entry, ignored))
      checkpoint_files_.push_back({"a checkpoint's", file});
  }
}

void RunFiles::RequireOutsideCheckpoints(const File& file) const {
  if (checkpoint_folder_.empty()) return;
  const fs::path inside =
      fs::path(ResolvedPath(file.path)).lexically_relative(ResolvedPath(checkpoint_folder_));
  if (inside.empty() || !IsCheckpointName(*inside.begin())) return;
  throw InputError(
      "{} {}: --checkpoint {} replaces and removes what has such a name; keep the "
      "file elsewhere",
      file.flag, file.path, checkpoint_folder_);
}

void RunFiles::RequireApart() const {
  std::multimap<std::string, const File*> read;
  for (const File& input : inputs_) {
    RequireOutsideCheckpoints(input);
    read.emplace(FileIdentity(input.path), &input);
  }
  for (const File& file : checkpoint_files_) read.emplace(FileIdentity(file.path), &file);
  std::map<std::string, const File*> written;
  for (const File& output : outputs_) {
    RequireOutsideCheckpoints(output);
    const std::string identity = FileIdentity(output.path);
    if (identity.empty()) continue;
    for (auto [same, end] = read.equal_range(identity); same != end; ++same) {
      const File& input = *same->second;
      if (output.part != ModelPart::kNone && output.part == input.part) continue;
      throw InputError("{} {}: would replace an input, {} {}; give {} another path", output.flag,
                       output.path, input.flag, input.path, output.flag);
    }
    // In transformers' cache, two files of one folder may be links to the same bytes.
    const File& first = *written.emplace(identity, &output).first->second;
    if (first.flag != output.flag) {
      throw InputError("{} {} and {} {} are one file; give each its own", first.flag, first.path,
                       output.flag, output.path);
    }
  }
}

PendingDump::PendingDump(std::string folder, const Job& job, const Plan& plan,
                         const Cluster& cluster)
    : path_(std::move(folder)) {
  if (path_.empty()) return;
  folder_.emplace(path_);
  RequireWritable(path_ + "/model.txt");
  subject_ = {job, plan, cluster};
}

void PendingDump::Write() const {
  if (subject_) Dump(subject_->job, subject_->plan, subject_->cluster, path_);
}

}  // namespace partita
