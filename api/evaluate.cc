#include "api/evaluate.h"

#include <algorithm>
#include <numeric>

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
      throw InputError("--outputs needs one micro-batch, since '{}' ties rows together",
                       job.step.row_coupling);
    });
    std::vector<SafetensorsWriter::Entry> entries;
    for (int i = 0; i < job.step.model_outputs; ++i) {
      const Tensor& output = job.step.tensor(job.step.graph.outputs[i]);
      const std::string name = job.model.OutputName(i);
      if (output.shape.empty() || output.shape[0] != job.batch ||
          job.step.uses[job.step.root[job.step.graph.outputs[i]]].producer.op == kNone) {
        session.ranks().Warn(
            fmt::format("--outputs leaves out '{}', which is not computed for each row", name));
        continue;
      }
      outputs_.emplace_back(i, name);
      entries.push_back({name, AccumulatorOf(output.dtype), output.shape});
      entries.back().shape[0] = rows;
    }
    session.ranks().Together([&] {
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

}  // namespace

Evaluation Evaluate(const Ranks& ranks, const RunOptions& run, const DataFiles& files,
                    const std::string& outputs_file,
                    const std::function<void(int64_t, int64_t)>& on_rows) {
  const Purpose purpose{.training = false, .store_outputs = !outputs_file.empty()};
  RunOptions options = WithShapesOf(files, ranks, run);
  auto session = std::make_unique<Session>(ranks, options, purpose);
  const Dataset data = OpenData(files, *session);
  const int64_t batch = session->job().batch;
  const bool own_loss = run.job.loss.kind == LossKind::kModel;
  std::optional<OutputsFile> outputs;
  if (purpose.store_outputs) outputs.emplace(*session, outputs_file, data.rows());

  Executor::Totals sums{};
  for (int64_t first = 0; first < data.rows(); first += batch) {
    std::vector<int64_t> rows(std::min(batch, data.rows() - first));
    std::iota(rows.begin(), rows.end(), first);
    if (std::ssize(rows) < batch && !session->job().step.row_coupling.empty()) {
      // Padding would change the result, so the last rows get a graph of their own.
      options.job.model.batch = rows.size();
      options.planning.plan_file.clear();
      options.planning.search.microbatches.reset();
      session.reset();
      session = std::make_unique<Session>(ranks, options, purpose);
    }
    const Executor::Totals totals = session->Run({data, rows});
    // A model's own loss is taken to be a mean over its rows.
    const double weight = own_loss ? rows.size() / totals[kCount] : 1;
    for (size_t total = 0; total < sums.size(); ++total) sums[total] += weight * totals[total];
    if (outputs) outputs->Append(*session, rows.size());
    if (ranks.is_first() && on_rows) on_rows(first + rows.size(), data.rows());
  }
  ranks.Together([&] {
    if (sums[kCount] == 0) throw InputError("{}: it has no label to evaluate on", files.paths[0]);
    if (outputs) outputs->Commit();
  });
  Evaluation evaluation{data.rows(), static_cast<int64_t>(sums[kCount]),
                        sums[kLossSum] / sums[kCount]};
  if (run.job.loss.kind == LossKind::kCrossEntropy)
    evaluation.accuracy = sums[kCorrect] / sums[kCount];
  return evaluation;
}

}  // namespace partita
