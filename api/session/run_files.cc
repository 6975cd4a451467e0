#include "api/session/run_files.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "api/session/base_weights.h"
#include "frontend/lora/peft_folder.h"
#include "io/file.h"
#include "io/file_identity.h"
#include "runtime/checkpoint/folder.h"

namespace partita {

namespace fs = std::filesystem;

RunFiles::RunFiles(const Ranks& ranks, const Job& job, const RunOptions& run, int devices)
    : ranks_(ranks) {
  ranks.Together([&] {
    if (!ranks.is_first()) return;
    ListInputs(job, run);
    if (!run.dump_folder.empty()) PrepareDump(run.dump_folder, devices);
  });
}

RunFiles::RunFiles(const Session& session, const RunOptions& run)
    : RunFiles(session.ranks(), session.job(), run, session.cluster().devices) {
  if (dump_folder_) dump_ = {session.job(), session.plan(), session.cluster(), run.dump_folder};
}

void RunFiles::ListInputs(const Job& job, const RunOptions& run) {
  for (const auto& [path, part] : FilesOfModel(job.model)) Reads("the model's", path, part);
  if (const std::string& adapter = job.options.model.lora.folder; !adapter.empty()) {
    for (const std::string& path : FilesOfAdapter(adapter))
      Reads("`adapter`", path, ModelPart::kAdapter);
  }
  Reads("`config`", job.options.run_file);
  Reads("`plan`", run.planning.plan_file);
  Reads("`pins`", run.planning.pins_file);
  if (!FindPreset(run.planning.cluster)) Reads("`cluster`", run.planning.cluster);
  if (run.weights.empty() || run.weights == kRandomSource) return;
  for (const auto& [path, part] : FilesOfWeights(run.weights)) Reads("`weights`", path, part);
}

void RunFiles::Reads(const std::string& role, const std::string& path, ModelPart part) {
  if (!path.empty()) inputs_.push_back({role, path, part});
}

void RunFiles::ReadsData(const std::string& role, const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    Reads(role, path);
    if (HasExtension(path, ".bin"))
      Reads("the index of " + role + ",", fs::path(path).replace_extension(".idx"));
  }
}

void RunFiles::Writes(const std::string& role, const std::string& path, ModelPart part) {
  if (!path.empty()) outputs_.push_back({role, path, part});
}

void RunFiles::PrepareDump(const std::string& folder, int devices) {
  dump_folder_.emplace(folder);
  RequireWritable(folder + "/model.txt");
  for (const char* name : {"model.txt", "graph.txt", "plan.textproto"})
    Writes("`dump`", fs::path(folder) / name);
  for (int rank = 0; rank < devices; ++rank)
    Writes("`dump`", fs::path(folder) / fmt::format("program_{}.txt", rank));
}

// A link may lead to these from anywhere.
std::vector<RunFiles::File> RunFiles::CheckpointFiles() const {
  std::vector<File> files;
  if (checkpoint_folder_.empty()) return files;
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(checkpoint_folder_, ignored)) {
    if (!IsCheckpointName(entry.filename())) continue;
    for (const fs::path& file : fs::directory_iterator(entry, ignored))
      files.push_back({"a checkpoint's", file});
  }
  return files;
}

void RunFiles::RequireOutsideCheckpoints(const File& file) const {
  if (checkpoint_folder_.empty()) return;
  const fs::path inside =
      fs::path(ResolvedPath(file.path)).lexically_relative(ResolvedPath(checkpoint_folder_));
  if (inside.empty() || !IsCheckpointName(*inside.begin())) return;
  throw InputError(
      "{} {}: `checkpoint` {} replaces and removes what has such a name; keep the "
      "file elsewhere",
      file.role, file.path, checkpoint_folder_);
}

void RunFiles::CompareAll() const {
  std::multimap<std::string, const File*> read;
  for (const File& input : inputs_) {
    RequireOutsideCheckpoints(input);
    read.emplace(FileIdentity(input.path), &input);
  }
  const std::vector<File> checkpoint_files = CheckpointFiles();
  for (const File& file : checkpoint_files) read.emplace(FileIdentity(file.path), &file);
  std::map<std::string, const File*> written;
  for (const File& output : outputs_) {
    RequireOutsideCheckpoints(output);
    const std::string identity = FileIdentity(output.path);
    if (identity.empty()) continue;
    for (auto [same, end] = read.equal_range(identity); same != end; ++same) {
      const File& input = *same->second;
      if (output.part != ModelPart::kNone && output.part == input.part) continue;
      throw InputError("{} {}: would replace an input, {} {}; give {} another path", output.role,
                       output.path, input.role, input.path, output.role);
    }
    // In transformers' cache, two files of one folder may be links to the same bytes.
    const File& first = *written.emplace(identity, &output).first->second;
    if (first.role != output.role) {
      throw InputError("{} {} and {} {} are one file; give each its own", first.role, first.path,
                       output.role, output.path);
    }
  }
}

void RunFiles::RequireApart() const {
  ranks_.Together([&] {
    if (ranks_.is_first()) CompareAll();
  });
}

bool RunFiles::ReplacesWeights() const {
  const auto holds_weights = [](const File& file) {
    return file.part != ModelPart::kNone && file.part != ModelPart::kAdapter &&
           file.part != ModelPart::kFolderFile;
  };
  std::set<std::string> written;
  for (const File& output : outputs_) written.insert(FileIdentity(output.path));
  const bool replaces = std::ranges::any_of(inputs_, [&](const File& input) {
    return holds_weights(input) && written.contains(FileIdentity(input.path));
  });
  return ranks_.Largest(replaces) > 0;
}

void RunFiles::WriteDump() const {
  if (dump_) Dump(dump_->job, dump_->plan, dump_->cluster, dump_->folder);
}

RunOptions WithoutDump(RunOptions run) {
  run.dump_folder.clear();
  return run;
}

}  // namespace partita
