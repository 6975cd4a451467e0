#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/array.h"
#include "graph/shard.h"
#include "io/safetensors.h"
#include "runtime/checkpoint/manifest.h"

namespace partita {

// Reads shards from a checkpoint, whatever ranks and plan wrote it. It opens only the files that
// hold them, and checks what it reads against the checksums. Faults throw DamagedCheckpoint.
class CheckpointReader {
 public:
  // Throws InputError if the checkpoint is of a newer version.
  explicit CheckpointReader(std::string folder);

  const Manifest& manifest() const { return manifest_; }

  // A shard of a parameter that the manifest lists, in `dtype`. See StoredName for `slot`.
  Array Read(const std::string& parameter, int slot, const Shard& shard, DType dtype);

 private:
  struct OpenFile {
    StoredArrays arrays;
    std::vector<bool> checked;  // For each block.
  };

  Array ReadBox(int file, const std::string& name, const Shard& box);
  OpenFile& Open(int file);
  void Check(int file, int64_t begin, int64_t end, std::vector<bool>& checked) const;
  std::string PathOf(int file) const { return folder_ + "/" + manifest_.files(file).name(); }

  std::string folder_;
  Manifest manifest_;
  std::map<std::string, int> parameters_;
  std::map<int, OpenFile> files_;
};

}  // namespace partita
