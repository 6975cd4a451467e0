#include "runtime/checkpoint/manifest.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "graph/error.h"
#include "io/file.h"
#include "proto/text_format.h"
#include "runtime/checkpoint/checksums.h"
#include "runtime/checkpoint/tiling.h"

namespace partita {
namespace {

constexpr uint32_t kCheckpointVersion = 2;
// A trillion parameters with their moments take a thirtieth of this.
constexpr int64_t kMostManifestBytes = int64_t{1} << 30;
// Far past any run, and low enough that counting on from them cannot overflow.
constexpr int64_t kMostSteps = int64_t{1} << 40;
constexpr int32_t kMostStepsAtScale = 1 << 30;

std::string PathIn(const std::string& folder) { return folder + "/manifest.textproto"; }

std::string FaultOf(const Manifest& manifest) {
  if (manifest.step() > kMostSteps || manifest.updates() < 0 ||
      manifest.updates() > manifest.step() || !(manifest.loss_scale() > 0) ||
      manifest.steps_at_loss_scale() < 0 || manifest.steps_at_loss_scale() > kMostStepsAtScale) {
    return "its step, updates or loss scale are out of range";
  }
  if (manifest.epoch() < 0 || manifest.epoch() > kMostSteps || manifest.epoch_rows() < 0 ||
      manifest.epoch_rows() > manifest.rows()) {
    return "its place in the data is out of range";
  }
  for (const Manifest::File& file : manifest.files()) {
    if (file.name().find('/') != std::string::npos)
      return fmt::format("the file {:?} is not in its folder", file.name());
    if (file.checksums_size() != CountChecksumBlocks(file.bytes()))
      return fmt::format("the file {:?} has the wrong number of checksums", file.name());
  }
  for (const Manifest::Tiling& tiling : manifest.tilings()) {
    if (!IsSound(tiling, manifest.files_size())) return "a tile lies outside its tensor";
    if (!IsGrid(tiling)) return "a tensor's tiles overlap, or form no grid";
  }
  for (const Manifest::Parameter& parameter : manifest.parameters()) {
    if (parameter.has_checksum()) {
      if (!parameter.trained()) continue;
      return fmt::format("{:?} trains, but has only a checksum", parameter.name());
    }
    if (parameter.tiling() < 0 || parameter.tiling() >= manifest.tilings_size() ||
        !IsFor(manifest.tilings(parameter.tiling()),
               {parameter.shape().begin(), parameter.shape().end()})) {
      return fmt::format("{:?} has no tiling of its shape", parameter.name());
    }
  }
  return "";
}

std::string ChecksumLine(std::string_view lines_before) {
  return fmt::format("checksum: {}", ChecksumOf(lines_before));
}

bool EndsInItsChecksum(std::string_view text) {
  text = absl::StripTrailingAsciiWhitespace(text);
  const size_t last_line = text.rfind('\n') + 1;
  return text.substr(last_line) == ChecksumLine(text.substr(0, last_line));
}

// Version 1 has no settings but three that its other fields give, and its place in the data follows
// from its step.
void CompleteVersion1(Manifest& manifest) {
  manifest.set_first_release(true);
  AddSetting("optimizer", {manifest.optimizer().substr(0, manifest.optimizer().find(' '))},
             manifest);
  AddSetting("batch", {fmt::to_string(manifest.batch())}, manifest);
  AddSetting("shuffle", {fmt::to_string(manifest.shuffle())}, manifest);
  if (manifest.batch() < 1 || manifest.rows() < manifest.batch()) return;
  const int64_t steps_per_epoch = manifest.rows() / manifest.batch();
  manifest.set_epoch(manifest.step() / steps_per_epoch);
  manifest.set_epoch_rows(manifest.step() % steps_per_epoch * manifest.batch());
}

}  // namespace

std::string StoredName(const std::string& parameter, int slot) {
  return slot == 0 ? "weights/" + parameter : fmt::format("moment{}/{}", slot, parameter);
}

Manifest::File DescribeFile(const std::string& folder, const std::string& name) {
  const InputFile file(folder + "/" + name);
  Manifest::File record;
  record.set_name(name);
  record.set_bytes(file.size());
  for (int64_t block = 0; block < CountChecksumBlocks(file.size()); ++block)
    record.add_checksums(ChecksumOfBlock(file, block));
  return record;
}

void AddSetting(const std::string& name, const std::vector<std::string>& values,
                Manifest& manifest) {
  Manifest::Setting& setting = *manifest.add_settings();
  setting.set_name(name);
  setting.mutable_values()->Assign(values.begin(), values.end());
}

void WriteManifest(const std::string& folder, Manifest manifest) {
  manifest.set_version(kCheckpointVersion);
  manifest.clear_checksum();
  const std::string text = PrintStored(manifest);
  WriteFileAtomically(PathIn(folder), text + ChecksumLine(text) + "\n");
}

Manifest ReadManifest(const std::string& folder) {
  std::string text;
  try {
    text = ReadTextFile(PathIn(folder), kMostManifestBytes);
  } catch (const InputError& error) {
    throw DamagedCheckpoint(error.what());
  }
  std::erase(text, '\r');
  Manifest manifest;
  std::string fault = ParseStored(text, kCheckpointVersion, manifest);
  if (manifest.version() > kCheckpointVersion) throw InputError("{}: {}", PathIn(folder), fault);
  if (fault.empty() && !EndsInItsChecksum(text)) fault = "it does not match its checksum";
  if (fault.empty()) fault = FaultOf(manifest);
  if (!fault.empty()) throw DamagedCheckpoint(fmt::format("{}: {}", PathIn(folder), fault));
  if (manifest.version() == 1) CompleteVersion1(manifest);
  return manifest;
}

}  // namespace partita
