#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "api/data.h"
#include "api/session.h"

namespace partita {

struct Evaluation {
  int64_t rows = 0;
  int64_t count = 0;  // Of the labels that are not ignored, or of the elements under mse.
  double loss = 0;
  std::optional<double> accuracy;  // Under cross-entropy.
};

// The loss over every row of the data, with dropout off and BatchNorm's running statistics. With
// `outputs_file`, it also writes the model's outputs there, as safetensors. `on_rows` is told, on
// the first rank, how many of how many rows are done.
Evaluation Evaluate(const Ranks& ranks, const RunOptions& run, const DataFiles& files,
                    const std::string& outputs_file = "",
                    const std::function<void(int64_t, int64_t)>& on_rows = {});

// The same between training steps, on a session's present weights and in its memory. The session
// must outlive it, and all ranks must make the same calls.
class Evaluator {
 public:
  explicit Evaluator(Session& trained)
      : trained_(trained), session_(Session::EvaluatorOf(trained)) {}

  Dataset Open(const DataFiles& files) const { return OpenData(files, session_); }
  // All, but a model that ties its rows together even in evaluation takes only whole batches.
  int64_t RowsCounted(int64_t rows) const;

  Evaluation Run(const Dataset& data);
  // On any number of rows, which every rank gives whole.
  Evaluation Run(const Arrays& rows) { return Run(OpenData(rows, session_)); }

 private:
  Session& trained_;
  Session session_;
};

}  // namespace partita
