#include "api/train.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "api/plan/first_release.h"
#include "api/plan/option_checks.h"
#include "api/save.h"
#include "api/session/agreement.h"
#include "api/session/run_files.h"
#include "api/session/trace.h"
#include "api/settings/kept.h"
#include "api/train/event_file.h"
#include "api/train/metrics_file.h"
#include "api/train/rescue.h"
#include "io/file.h"
#include "ops_info/step/parameter_groups.h"

namespace partita {
namespace {

using OnStep = std::function<void(const TrainProgress&)>;

int64_t TotalSteps(const TrainOptions& options, const BatchOrder& order) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t by_epochs = order.StepsFor(options.epochs.value_or(1));
  return std::min(options.steps.value_or(by_epochs), by_epochs);
}

bool IsDue(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

// Empty without a balancing loss.
std::string DescribeBalanceLoss(const Job& job) {
  if (job.step.routers.empty() || BalanceLossOf(job) == 0) return "";
  return fmt::format(
      "The loss includes {} times the routers' imbalance{}. That is taken for each row and layer, "
      "where transformers pools all rows and layers",
      BalanceLossOf(job), job.options.balance_loss ? "" : " (the config's; see `balance-loss`)");
}

// The held-out data, with what evaluates it.
class Validation {
 public:
  Validation(Session& session, const TrainOptions& options)
      : evaluator_(session),
        data_(evaluator_.Open(DataFiles{options.eval_paths, options.data.options})) {
    RequireAgreement(session.ranks(), {{"the rows of `eval-data`", fmt::to_string(data_.rows())}});
    const int64_t left_out = data_.rows() - evaluator_.RowsCounted(data_.rows());
    if (left_out == data_.rows()) {
      throw SharedError(2, fmt::format("{}: its {} rows do not fill a batch, and the model ties a "
                                       "batch's rows together; add rows, or lower `batch`",
                                       options.eval_paths[0], left_out));
    }
    if (left_out > 0) {
      session.ranks().Warn(fmt::format(
          "validation leaves out the last {} of {} rows, as the model ties a batch's rows together",
          left_out, data_.rows()));
    }
  }

  Evaluation Run() { return evaluator_.Run(data_); }

 private:
  Evaluator evaluator_;
  Dataset data_;
};

RunOptions ForSession(RunOptions run, const TrainOptions& options) {
  run.defer_weights = options.checkpoints.resume;
  run.validates = !options.eval_paths.empty();
  return WithoutDump(std::move(run));
}

// One call of Train. Making it finds all that would refuse the run, and changes no file.
class TrainingRun {
 public:
  TrainingRun(const Ranks& ranks, const RunOptions& run, const TrainOptions& options)
      : ranks_(ranks),
        options_(options),
        session_(ranks, ForSession(run, options), {}),
        data_(OpenData(options.data, session_)) {
    ranks.Together([&] { RequireUnfolded(session_.job()); });
    RequireAgreement(ranks,
                     {{"the data's rows", fmt::to_string(data_.rows())},
                      {"whether this is fine-tuning", fmt::to_string(IsFineTuning(session_))}});
    const Hyperparameters numbers = WithDefaultRate(options.hyperparameters, session_);
    TrainOptions settled = options;
    settled.hyperparameters = numbers;
    settings_ = KeptSettings(run, settled);
    PrepareOutputs(run);

    const std::optional<Trainer::State> restored =
        checkpoints_ ? checkpoints_->Restore() : std::nullopt;
    if (options.checkpoints.resume && !restored) session_.LoadWeights(run);
    ranks.Together([&] {
      order_.emplace(data_.rows(), session_.job().batch, session_.seed(), options.shuffle,
                     checkpoints_ ? checkpoints_->restored_place() : DataPlace());
      total_ = TotalSteps(options, *order_);
      trainer_.emplace(session_, numbers, total_);
      if (restored) trainer_->set_state(*restored);
      if (traces() && total_ <= steps())
        throw InputError("`trace` shows the last step, so take at least one");
    });
    WatchBase(restored.has_value());
    if (!options.eval_paths.empty()) validation_.emplace(session_, options);
    Announce();
    // A bad row, or too little memory, then ends the run before it has anything to lose.
    if (validation_) {
      result_.evaluation = validation_->Run();
      ranks.Say(fmt::format("Validation loss before step {}: {:.4f}", steps() + 1,
                            result_.evaluation->loss));
    }
  }

  TrainResult Run(const OnStep& on_step) {
    result_.predicted_step_seconds = session_.planned().prediction.step_seconds;
    if (options_.on_start) options_.on_start();
    try {
      while (steps() < total_ && !result_.stopped) TakeStep(on_step);
      if (result_.steps_taken == 0) ranks_.Together([&] { BeginOutputs(steps()); });
      SaveAtEnd();
    } catch (const SharedError& error) {
      const std::string outcome = IsWorthKeeping(error) ? KeepLastStep() : "";
      if (outcome.empty()) throw;
      throw SharedError(error.status(), fmt::format("{}. {}", error.what(), outcome));
    }
    result_.steps = steps();
    if (traces() && result_.stopped)
      ranks_.Warn("`trace` shows the last step, which was not reached");
    if (traces() && !result_.stopped) WriteMeasuredTrace(session_, options_.trace_file);
    return result_;
  }

 private:
  int64_t steps() const { return trainer_->state().steps; }
  bool traces() const { return !options_.trace_file.empty(); }
  DataOrder data_order() const { return {data_.rows(), options_.shuffle}; }

  // Folders come first, as the other outputs may lie in them.
  void PrepareOutputs(const RunOptions& run) {
    if (!options_.checkpoints.folder.empty())
      checkpoints_.emplace(session_, options_.checkpoints, data_order(), settings_);
    ranks_.Together([&] {
      if (!ranks_.is_first() || options_.tensorboard_folder.empty()) return;
      events_folder_.emplace(options_.tensorboard_folder);
      events_path_ = EventFile::NewPathIn(options_.tensorboard_folder);
      RequireWritable(events_path_);
    });
    RunFiles& files = files_.emplace(session_, run);
    files.ReadsData("`data`", options_.data.paths);
    files.ReadsData("`eval-data`", options_.eval_paths);
    files.KeepsCheckpointsIn(options_.checkpoints.folder);
    if (!options_.save_file.empty())
      saver_.emplace(session_, options_.save_file, options_.save_dtype, options_.merge, files);
    files.Writes("`metrics`", options_.metrics_file);
    files.Writes("`tensorboard`", events_path_);
    files.Writes("`trace`", options_.trace_file);
    files.RequireApart();
    ranks_.Together([&] {
      if (!ranks_.is_first()) return;
      if (traces()) RequireWritable(options_.trace_file);
      if (!options_.metrics_file.empty()) MetricsFile::RequireWritable(options_.metrics_file);
    });
  }

  // Checkpoints and the save count on the frozen weights staying as they are now. If the save
  // itself will replace them, the checkpoints hold them instead.
  void WatchBase(bool is_resumed) {
    if (files_->ReplacesWeights()) {
      if (is_resumed && total_ <= steps()) ranks_.Together([&] { RequireBaseKept(); });
      session_.set_base({});
    }
    const bool saves_base = saver_ && (options_.merge || !session_.job().model.adapters);
    if (checkpoints_ || saves_base) session_.ChecksumBase();
  }

  // Without a further step, no checkpoint follows the one that was resumed.
  void RequireBaseKept() const {
    const bool changes_base = options_.merge || options_.save_dtype != DType::kFloat32;
    if (!changes_base || session_.base().checksums.empty()) return;
    throw InputError(
        "`save` {}: would replace the frozen weights that `checkpoint` {} needs, as it keeps only "
        "their checksums; name another path",
        options_.save_file, options_.checkpoints.folder);
  }

  // Not before the first step is whole, as a bad row in it refuses the run too.
  void BeginOutputs(int64_t steps_done) {
    if (!ranks_.is_first()) return;
    files_->WriteDump();
    if (!options_.metrics_file.empty()) metrics_.emplace(options_.metrics_file, steps_done);
    if (events_path_.empty()) return;
    events_.emplace(events_path_, steps_done == 0 ? 0 : steps_done + 1);
    if (steps_done == 0 && result_.evaluation) events_->Add(0, FiguresOf(*result_.evaluation));
  }

  void Announce() const {
    ranks_.Say(session_.summary());
    ranks_.Say(fmt::format("Training on {} rows; each rank: {}", data_.rows(),
                           session_.backend().Description()));
    ranks_.Say(session_.executor().recording_notice());
    ranks_.Say(DescribeDelegation(session_.job().step, session_.job().options.optimizer));
    ranks_.Say(DescribeBalanceLoss(session_.job()));
    const char* origin = options_.hyperparameters.learning_rate.peak ? ""
                         : session_.job().model.adapters ? " (the default for adapters; see `lr`)"
                         : IsFineTuning(session_) ? " (the default for fine-tuning; see `lr`)"
                                                  : " (the default; see `lr`)";
    ranks_.Say(fmt::format("Learning rate: {}{}",
                           trainer_->hyperparameters().learning_rate.Description(total_), origin));
    if (const int64_t rows = order_->leftover_rows(); rows > 0) {
      ranks_.Say(fmt::format("Each epoch leaves out {} row{}, too few for a batch of {}", rows,
                             rows == 1 ? "" : "s", session_.job().batch));
    }
  }

  void TakeStep(const OnStep& on_step) {
    const int64_t step = steps();
    const bool is_last = step + 1 == total_;
    const std::vector<int64_t> next_rows =
        is_last ? std::vector<int64_t>() : order_->RowsOfStep(step + 1);
    if (traces() && is_last) session_.executor().SetTimed(true);
    const StepReport report = trainer_->Step(data_, order_->RowsOfStep(step), next_rows);
    if (traces() && is_last) session_.executor().SetTimed(false);
    result_.loss = report.loss;
    result_.seconds += report.seconds;
    result_.step_seconds +=
        (report.seconds - result_.step_seconds) / std::max<int64_t>(result_.steps_taken++, 1);

    std::optional<Evaluation> evaluation;
    if (validation_ && (is_last || IsDue(options_.eval_every, report.step)))
      evaluation = validation_->Run();
    result_.stopped = LogAndAskToStop(report, evaluation, on_step) && !is_last;
    if (evaluation) Accept(*evaluation);
    if (checkpoints_ && IsDue(options_.checkpoints.every, report.step) && !is_last &&
        !result_.stopped) {
      RequireFiniteLoss(next_rows, report.step + 1, "loss");
      checkpoints_->Save(trainer_->state());
    }
  }

  // The other ranks wait meanwhile, so a large batch is judged by its first rows.
  std::optional<int64_t> RealTokensOf(int64_t step) const {
    constexpr int64_t kMostCounted = 1 << 15;
    const Job& job = session_.job();
    std::vector<int64_t> rows = order_->RowsOfStep(step);
    rows.resize(std::clamp<int64_t>(kMostCounted / job.step.TokensInRow(), 1, job.batch));
    const std::optional<int64_t> counted = data_.RealTokens(rows);
    return counted ? std::optional(*counted * job.batch / std::ssize(rows)) : std::nullopt;
  }

  // One collective tells all ranks of a wish to stop, and of a file that could not be written.
  bool LogAndAskToStop(const StepReport& report, const std::optional<Evaluation>& evaluation,
                       const OnStep& on_step) {
    enum Verdict : uint8_t { kGoOn, kStop, kFail };
    const Job& job = session_.job();
    const bool shows = ranks_.is_first() && on_step;
    int64_t tokens = job.batch * job.step.TokensInRow();
    std::exception_ptr failure;
    try {
      if (shows && tokens > 0) tokens = RealTokensOf(report.step - 1).value_or(tokens);
      if (result_.steps_taken == 1) BeginOutputs(report.step - 1);
      if (metrics_) metrics_->Add(report.step, FiguresOf(report, evaluation));
      if (events_) events_->Add(report.step, FiguresOf(report, evaluation));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    if (shows) on_step({report, total_, job.batch, tokens, evaluation});
    const int64_t verdict = ranks_.Largest(failure                  ? kFail
                                           : options_.should_stop() ? kStop
                                                                    : kGoOn);
    if (verdict == kFail) {
      ranks_.Together([&] {
        if (failure) std::rethrow_exception(failure);
      });
    }
    return verdict == kStop;
  }

  void Accept(const Evaluation& evaluation) {
    if (std::isfinite(result_.evaluation->loss) && !std::isfinite(evaluation.loss)) {
      throw NotFiniteError(fmt::format(
          "step {}: the validation loss is no longer finite. Try a lower `lr`, `clip` or a wider "
          "`precision`",
          steps()));
    }
    result_.evaluation = evaluation;
  }

  // No step has used the newest weights yet, and they are about to replace older ones.
  void RequireFiniteLoss(std::span<const int64_t> rows, int64_t step, const char* what) {
    if (!std::isfinite(trainer_->Rehearse(data_, rows)))
      throw NotFiniteError(NotFiniteMessage(ranks_, step, what, data_, rows));
  }

  void SaveAtEnd() {
    if (result_.steps_taken > 0 && (checkpoints_ || saver_) && !options_.saves_unsound)
      RequireFiniteLoss(order_->RowsOfStep(steps() - 1), steps(), "loss after its update");
    if (checkpoints_) checkpoints_->Save(trainer_->state());
    if (saver_) saver_->Save();
  }

  // A loss that is not finite comes of a batch or of the weights. Sound weights do about as well on
  // the last whole step's rows as that step did.
  bool IsWorthKeeping(const SharedError& error) {
    if (result_.steps_taken == 0 || (!checkpoints_ && !saver_)) return false;
    const bool is_other = dynamic_cast<const NotFiniteError*>(&error) == nullptr;
    try {
      const double loss = trainer_->Rehearse(data_, order_->RowsOfStep(steps() - 1));
      return std::isfinite(loss) && (is_other || loss <= result_.loss + std::abs(result_.loss) + 1);
    } catch (const SharedError&) {
      return is_other;  // The data can no longer be read.
    }
  }

  std::string KeepLastStep() {
    return Rescue({session_, trainer_->state(), data_order(), settings_,
                   checkpoints_ ? &*checkpoints_ : nullptr, options_.checkpoints.folder,
                   options_.save_file, options_.merge});
  }

  const Ranks& ranks_;
  const TrainOptions& options_;
  Session session_;
  const Dataset data_;
  SettingValues settings_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<OutputFolder> events_folder_;
  std::optional<RunFiles> files_;
  std::optional<Saver> saver_;
  // Only the first rank has these.
  std::optional<MetricsFile> metrics_;
  std::string events_path_;
  std::optional<EventFile> events_;
  std::optional<BatchOrder> order_;
  int64_t total_ = 0;
  std::optional<Trainer> trainer_;
  std::optional<Validation> validation_;
  TrainResult result_;
};

}  // namespace

TrainResult Train(const Ranks& ranks, const RunOptions& given_run, const TrainOptions& given,
                  const OnStep& on_step) {
  RunOptions run = given_run;
  TrainOptions options = given;
  ResumedSettings resumed = SettingsToResume(ranks, options.checkpoints);
  // That is where the frozen weights were read. They may have moved since.
  if (const auto base = resumed.values.extract("weights"); base && run.weights.empty())
    run.weights = run.job.model.weights = base.mapped()[0];
  if (resumed.has_own_head) run.job.model.has_own_head = resumed.has_own_head;
  ranks.Together([&] {
    RequirePositive("eval_every", options.eval_every);
    for (const std::string& notice : AdoptSettings(resumed.values, run, options)) ranks.Say(notice);
  });
  RequireAgreement(ranks, AgreedSettings(Command::kTrain, {.run = run, .train = options}));
  ranks.Together([&] { run.job.model.documents |= MarksDocuments(options.eval_paths); });
  run = WithShapesOf(options.data, ranks, run);
  if (resumed.is_of_first_release) {
    std::optional<double>& rate = options.hyperparameters.learning_rate.peak;
    rate = rate.value_or(kFirstReleaseRate);
    ranks.Together([&] {
      for (const std::string& notice : KeepFirstRelease(run.job, FixedMicrobatches(run.planning)))
        ranks.Warn(notice);
    });
  }
  return TrainingRun(ranks, run, options).Run(on_step);
}

}  // namespace partita
