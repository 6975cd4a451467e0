#include "io/hub_cache.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include <filesystem>

namespace partita {

// The cache keeps each revision in models--OWNER--NAME/snapshots/REVISION.
std::optional<HubModel> HubModelAt(const std::string& folder) {
  const std::filesystem::path path = std::filesystem::weakly_canonical(folder);
  const std::string repository = path.parent_path().parent_path().filename();
  std::string_view name = repository;
  if (path.parent_path().filename() != "snapshots" || !absl::ConsumePrefix(&name, "models--"))
    return std::nullopt;
  return HubModel{absl::StrReplaceAll(name, {{"--", "/"}}), path.filename()};
}

}  // namespace partita
