#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "graph/error.h"

namespace partita {

// A Hugging Face folder that partita does not build itself, and that has no graph for this job.
class NeedsConversion : public InputError {
 public:
  // `reason` starts with the file that it is about. If it is the sequence, the remedy names that.
  NeedsConversion(std::string_view reason, std::string folder,
                  std::optional<int64_t> sequence = std::nullopt, bool is_for_sequence = false);

  const std::string& folder() const { return folder_; }
  // The job's, if its settings or its data tell.
  std::optional<int64_t> sequence() const { return sequence_; }

 private:
  std::string folder_;
  std::optional<int64_t> sequence_;
};

}  // namespace partita
