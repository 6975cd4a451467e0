#include "api/train/rescue.h"

#include <filesystem>

#include "api/save.h"
#include "io/file_identity.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

// A path beside that of the save, which nothing has yet. Empty if there is no such place.
std::string FreePathBeside(const RescuedRun& run, const std::string& ending) {
  return run.session.ranks().OnFirst([&]() -> std::string {
    if (run.save_path.empty() || FileIdentity(run.save_path).empty()) return "";
    std::string base = run.save_path;
    while (base.ends_with('/')) base.pop_back();
    if (base.ends_with('.')) base = ResolvedPath(base);
    std::string path = base + ending;
    for (int copy = 2; fs::exists(fs::symlink_status(path)); ++copy)
      path = fmt::format("{}.{}{}", base, copy, ending);
    return path;
  });
}

std::string WriteCheckpoint(const RescuedRun& run) {
  std::string folder = run.checkpoint_folder;
  if (run.checkpoints != nullptr) {
    run.checkpoints->Add(run.state);
  } else {
    folder = FreePathBeside(run, ".checkpoint");
    if (folder.empty()) return "";
    Checkpoints(run.session, {.folder = folder}, run.order, run.settings).Add(run.state);
  }
  return fmt::format("Step {} is saved: go on from it with `checkpoint` {} `resume`",
                     run.state.steps, folder);
}

std::string WriteWeights(const RescuedRun& run) {
  const std::string path =
      FreePathBeside(run, fmt::format(".step-{}.safetensors", run.state.steps));
  if (path.empty()) return "";
  SaveWeights(run.session, path, DType::kFloat32, run.merge);
  return fmt::format("The weights of step {} are saved in {}", run.state.steps, path);
}

}  // namespace

std::string Rescue(const RescuedRun& run) {
  std::string obstacle;
  // The checkpoints' disk may be full, and the nodes may not share the save's.
  for (const auto write : {WriteCheckpoint, WriteWeights}) {
    try {
      if (std::string outcome = write(run); !outcome.empty()) return outcome;
    } catch (const SharedError& error) {
      obstacle = error.what();
    }
  }
  if (obstacle.empty()) return "";
  return fmt::format("Step {} could not be kept: {}", run.state.steps, obstacle);
}

}  // namespace partita
