#include "api/evaluate.h"

#include <algorithm>
#include <cmath>

#include "api/session/agreement.h"
#include "api/session/run_files.h"
#include "io/safetensors.h"

namespace partita {
namespace {

// The outputs that have a row for each of the data's.
class OutputsFile {
 public:
  OutputsFile(const Session& session, const std::string& path, int64_t rows) {
    const Job& job = session.job();
    session.ranks().Together([&] {
      if (job.batch == job.step.batch) return;
      throw InputError("`outputs` needs one micro-batch, since '{}' ties rows together",
                       job.step.row_coupling);
    });
    std::vector<SafetensorsWriter::Entry> entries;
    for (int i = 0; i < job.step.model_outputs; ++i) {
      const Tensor& output = job.step.tensor(job.step.graph.outputs[i]);
      const std::string name = job.model.OutputName(i);
      if (output.shape.empty() || output.shape[0] != job.batch ||
          job.step.uses[job.step.root[job.step.graph.outputs[i]]].producer.op == kNone) {
        session.ranks().Warn(
            fmt::format("`outputs` leaves out '{}', which is not computed for each row", name));
        continue;
      }
      outputs_.emplace_back(i, name);
      entries.push_back({name, AccumulatorOf(output.dtype), output.shape});
      entries.back().shape[0] = rows;
    }
    session.ranks().Together([&] {
      if (entries.empty())
        throw InputError("`outputs`: the model computes no output for each row; leave it out");
      if (session.ranks().is_first()) writer_.emplace(path, entries);
    });
  }

  void Append(Session& session, int64_t rows) {
    for (const auto& [index, name] : outputs_) {
      const std::optional<Array> values =
          session.TakeStored(session.job().step.graph.outputs[index]);
      if (!values) continue;
      Shard real = Shard::Whole(values->shape());
      real.dims[0][0].size = rows;
      writer_->Append(name, ExtractShard(*values, real));
    }
  }

  void Commit() {
    if (writer_) writer_->Commit();
  }

 private:
  // By their place among the outputs, as the last rows may have a graph with other ids.
  std::vector<std::pair<int, std::string>> outputs_;
  std::optional<SafetensorsWriter> writer_;
};

// The totals of the batches so far.
class Tally {
 public:
  // Evaluates `count` rows from `first` on.
  void Add(Session& session, const Dataset& data, int64_t first, int64_t count) {
    std::vector<int64_t> rows = Ascending(count, first);
    const Executor::Totals totals = session.Run({data, rows});
    loss_ = session.job().options.loss.kind;
    // A model's own loss is taken to be a mean over its rows, unless it has a count of its own.
    const bool by_rows = loss_ == LossKind::kModel && session.job().step.count == kNone;
    const double weight = by_rows ? count / totals[kCount] : 1;
    for (size_t total = 0; total < sums_.size(); ++total) sums_[total] += weight * totals[total];
    rows_ += count;
  }

  // All ranks have the same totals, so all throw alike.
  Evaluation Result(const std::string& source) const {
    if (sums_[kCount] == 0) throw SharedError(2, source + ": it has no label to evaluate on");
    Evaluation evaluation{rows_, std::llround(sums_[kCount]), sums_[kLossSum] / sums_[kCount]};
    if (loss_ == LossKind::kCrossEntropy) evaluation.accuracy = sums_[kCorrect] / sums_[kCount];
    return evaluation;
  }

 private:
  LossKind loss_ = LossKind::kCrossEntropy;
  Executor::Totals sums_{};
  int64_t rows_ = 0;
};

}  // namespace

Evaluation Evaluate(const Ranks& ranks, const RunOptions& run, const DataFiles& files,
                    const std::string& outputs_file,
                    const std::function<void(int64_t, int64_t)>& on_rows) {
  const Purpose purpose{.training = false, .store_outputs = !outputs_file.empty()};
  RequireAgreement(ranks,
                   AgreedSettings(Command::kEval, {.run = run, .eval = {files, outputs_file}}));
  RunOptions options = WithoutDump(WithShapesOf(files, ranks, run));
  auto session = std::make_unique<Session>(ranks, options, purpose);
  const Dataset data = OpenData(files, *session);
  const int64_t batch = session->job().batch;
  RunFiles all(*session, run);
  all.ReadsData("`data`", files.paths);
  all.Writes("`outputs`", outputs_file);
  all.RequireApart();
  std::optional<OutputsFile> outputs;
  if (purpose.store_outputs) outputs.emplace(*session, outputs_file, data.rows());

  Tally tally;
  for (int64_t first = 0; first < data.rows(); first += batch) {
    const int64_t count = std::min(batch, data.rows() - first);
    if (count < batch && !session->job().step.row_coupling.empty()) {
      // Padding would change the result, so the last rows get a graph of their own.
      options.job.model.batch = count;
      options.planning.plan_file.clear();
      options.planning.search.microbatches.reset();
      session.reset();
      session = std::make_unique<Session>(ranks, options, purpose);
    }
    tally.Add(*session, data, first, count);
    if (outputs) outputs->Append(*session, count);
    if (ranks.is_first() && on_rows) on_rows(first + count, data.rows());
  }
  const Evaluation evaluation = tally.Result(files.paths[0]);
  ranks.Together([&] {
    if (outputs) outputs->Commit();
    all.WriteDump();
  });
  return evaluation;
}

int64_t Evaluator::RowsCounted(int64_t rows) const {
  const Job& job = session_.job();
  return job.step.row_coupling.empty() ? rows : rows - rows % job.batch;
}

Evaluation Evaluator::Run(const Dataset& data) {
  const Ranks::Activity activity = session_.ranks().Doing("Validating");
  session_.FollowWeightsOf(trained_);
  const int64_t batch = session_.job().batch;
  const int64_t rows = RowsCounted(data.rows());
  Tally tally;
  for (int64_t first = 0; first < rows; first += batch)
    tally.Add(session_, data, first, std::min(batch, rows - first));
  return tally.Result("the validation data");
}

}  // namespace partita
