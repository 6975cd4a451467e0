#pragma once

// The forms in which a run's weights are saved. They serve only the first rank.

#include <memory>
#include <string>

#include "api/session.h"
#include "api/session/run_files.h"

namespace partita {

class SaveTarget {
 public:
  virtual ~SaveTarget() = default;

  // What it would replace or remove.
  virtual void ListIn(RunFiles& files) const = 0;
  // It reads each tensor in order, in runs of whole rows, of itself or of one expert's matrix.
  virtual void Write(const WeightReader& weights) const = 0;
};

// The form that the path and the model call for. Throws InputError if it could not be written, or
// would lose something. The session must outlive it.
std::unique_ptr<SaveTarget> MakeSaveTarget(const Session& session, const std::string& path,
                                           DType dtype, bool merge);

}  // namespace partita
