#include "api/checkpoints.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <utility>
#include <vector>

#include "api/plan/first_release.h"
#include "api/plan/option_checks.h"
#include "api/session/base_weights.h"
#include "api/train/checkpoint_contents.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"

namespace partita {
namespace {

// The newest that can be read. Restore tells of the others.
std::optional<Manifest> NewestManifest(const std::string& folder) {
  for (const int64_t step : CheckpointSteps(folder)) {
    try {
      return ReadManifest(CheckpointPath(folder, step));
    } catch (const DamagedCheckpoint&) {
      continue;
    }
  }
  return std::nullopt;
}

bool IsHead(const Manifest::Parameter& parameter) { return parameter.name() == kHeadWeight; }

// The part of the newest manifest that all ranks need before they have a job. Empty if there is
// none.
Manifest OutlineOfNewest(const Ranks& ranks, const std::string& folder) {
  const std::optional<Manifest> newest = NewestManifest(folder);
  Manifest outline;
  if (!newest) return outline;
  outline.set_version(newest->version());
  outline.set_first_release(newest->first_release());
  *outline.mutable_settings() = newest->settings();
  if (!newest->base().empty()) AddSetting("weights", {newest->base()}, outline);
  if (std::ranges::any_of(newest->parameters(), IsHead))
    outline.add_parameters()->set_name(kHeadWeight);
  if (newest->version() > 1) return outline;
  ranks.Warn(
      "a checkpoint of version 1 keeps neither the rate nor the optimizer's other numbers, so "
      "they are those that are given now, or else the first release's defaults");
  // It was told to keep at least as many as it has kept.
  const int64_t keep = std::max<int64_t>(CheckpointSteps(folder).size(), CheckpointOptions().keep);
  AddSetting("checkpoint-keep", {fmt::to_string(keep)}, outline);
  return outline;
}

}  // namespace

ResumedSettings SettingsToResume(const Ranks& ranks, const CheckpointOptions& options) {
  Manifest outline;
  PARTITA_CHECK(outline.ParseFromString(ranks.OnFirst([&] {
    return options.resume ? OutlineOfNewest(ranks, options.folder).SerializeAsString() : "";
  })));
  ResumedSettings resumed{.is_of_first_release = outline.first_release()};
  for (const Manifest::Setting& setting : outline.settings())
    resumed.values[setting.name()] = {setting.values().begin(), setting.values().end()};
  if (outline.version() > 1)
    resumed.has_own_head = std::ranges::any_of(outline.parameters(), IsHead);
  return resumed;
}

class Checkpoints::Impl {
 public:
  Impl(Session& session, CheckpointOptions options, DataOrder order, SettingValues settings)
      : session_(session),
        ranks_(session.ranks()),
        options_(std::move(options)),
        order_(order),
        settings_(std::move(settings)) {
    const std::string trial = ranks_.OnFirst([&] {
      RequirePositive("keep", options_.keep);
      RequirePositive("every", options_.every);
      folder_.emplace(options_.folder);
      found_ = folder_->Steps();
      if (!found_.empty() && !options_.resume) {
        throw InputError("{}: holds a checkpoint of step {}; add `resume`, or name another folder",
                         options_.folder, found_[0]);
      }
      return folder_->NewDraft();
    });
    try {
      ranks_.Together([&] { RequireShared(trial); });
    } catch (const SharedError&) {
      if (folder_) folder_->RemoveDrafts();
      throw;
    }
    if (folder_) folder_->RemoveDrafts();
    newest_step_ = ranks_.Largest(found_.empty() ? -1 : found_[0]);
  }

  std::optional<Trainer::State> Restore() {
    const int64_t count = ranks_.Largest(found_.size());
    std::vector<int64_t> damaged;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t step = ranks_.Largest(ranks_.is_first() ? found_[i] : 0);
      const std::string damage = Load(PathOf(step));
      if (!damage.empty()) {
        ranks_.Warn(fmt::format("the checkpoint of step {} is damaged: {}", step, damage));
        damaged.push_back(step);
        continue;
      }
      damaged_ = std::move(damaged);
      ranks_.Say("Resuming from " + PathOf(step));
      return Adopt((*source_)->manifest());
    }
    if (count == 0 && options_.resume)
      ranks_.Say(options_.folder + " holds no checkpoint yet, so the run starts afresh");
    if (count == 0) return std::nullopt;
    throw SharedError(2, fmt::format("{}: all of its checkpoints are damaged. Copy one back, or "
                                     "name another folder to start afresh",
                                     options_.folder));
  }

  const DataPlace& restored_place() const { return restored_place_; }

  void Save(const Trainer::State& state, bool removes_old) {
    SetAsideDamaged();
    if (saved_step_ == state.steps) return;
    if (state.steps <= newest_step_) {
      throw SharedError(2, fmt::format("{}: holds step {}, so step {} cannot follow; give the "
                                       "trainer the state that Restore returns",
                                       options_.folder, newest_step_, state.steps));
    }
    try {
      Write(state);
    } catch (const SharedError& error) {
      if (folder_) folder_->RemoveDrafts();
      throw SharedError(1, fmt::format("step {} was not saved, and earlier checkpoints stand: {}",
                                       state.steps, error.what()));
    }
    saved_step_ = newest_step_ = state.steps;
    ranks_.Together([&] {
      if (*source_) source_->emplace(PathOf(state.steps));
    });
    ranks_.Together([&] {
      if (folder_ && removes_old) folder_->KeepNewest(options_.keep);
    });
  }

 private:
  std::string PathOf(int64_t step) const { return CheckpointPath(options_.folder, step); }

  void RequireShared(const std::string& draft) const {
    if (!std::filesystem::is_directory(draft)) {
      throw InputError("{}: is not the same folder on rank {}; name one that all nodes share",
                       options_.folder, ranks_.world().rank());
    }
    RequireWritable(draft + "/trial");
  }

  // Not on restoring, as a run that is then refused changes no file.
  void SetAsideDamaged() {
    const std::vector<int64_t> steps = std::exchange(damaged_, {});
    if (steps.empty()) return;
    ranks_.OnFirst([&] {
      for (const int64_t step : steps)
        ranks_.Say("Set the damaged checkpoint aside as " + folder_->SetAside(step));
      return "";
    });
  }

  [[noreturn]] static void RefuseBase(const std::string& path, const std::string& fault) {
    throw InputError(
        "{}: keeps only checksums of the frozen weights, and {}. Give the weights that the run "
        "began with, as the model's or with `weights`",
        path, fault);
  }

  // Without checksums, as those of the weights that are there now are yet to be taken.
  BaseWeights BaseNamedBy(const Manifest& manifest) const {
    const std::string& given = session_.weights_option();
    BaseWeights base{given.empty() ? manifest.base() : given, manifest.base_seed()};
    for (const Manifest::Parameter& parameter : manifest.parameters()) {
      if (parameter.has_checksum()) base.checksums.try_emplace(parameter.name());
    }
    return base;
  }

  // Reads the checkpoint, and the base for what that lacks.
  Session::StateReader ReaderOf(const BaseWeights& base, const std::string& path) const {
    WeightReader weights;
    try {
      if (!base.checksums.empty())
        weights = BaseWeightsOf(session_.job().model, base.source, base.seed);
    } catch (const InputError& error) {
      RefuseBase(path, fmt::format("those cannot be read ({})", error.what()));
    }
    return [source = source_, weights, fixed = base.checksums](const Tensor& tensor, int slot,
                                                               const Shard& shard) {
      if (fixed.contains(tensor.name)) return weights(tensor.name, shard);
      return (*source)->Read(tensor.name, slot, shard, AccumulatorOf(tensor.dtype));
    };
  }

  void RequireSameBase(const std::string& path) {
    session_.ChecksumBase();
    const BaseWeights& base = session_.base();
    ranks_.Together([&] {
      for (const Manifest::Parameter& parameter : (*source_)->manifest().parameters()) {
        if (!parameter.has_checksum() ||
            base.checksums.at(parameter.name()) == parameter.checksum())
          continue;
        RefuseBase(
            path, fmt::format("the base has changed: '{}' of {} is not as it was", parameter.name(),
                              base.source.empty() ? session_.job().model.path : base.source));
      }
    });
  }

  // Returns what any rank found damaged, or nothing.
  std::string FindDamage(const std::function<void()>& read) const {
    std::string damage;
    ranks_.Together([&] {
      try {
        read();
      } catch (const DamagedCheckpoint& error) {
        damage = error.what();
      }
    });
    for (std::string& other : ranks_.world().Exchange(damage)) {
      if (!other.empty()) return std::move(other);
    }
    return "";
  }

  // The same.
  std::string Load(const std::string& path) {
    std::string damage = FindDamage([&] {
      const Manifest& manifest = source_->emplace(path).manifest();
      RequireSameJob(session_.job(), manifest, path);
      BaseWeights base = BaseNamedBy(manifest);
      session_.LoadState(ReaderOf(base, path));
      session_.set_base(std::move(base));
    });
    if (!damage.empty()) return damage;
    RequireSameBase(path);
    const OwnShards own = FindOwnShards(session_);
    // Found now, and not by the next save, if it is in what stays off the device.
    return FindDamage([&] {
      for (const auto& [t, shard] : own) {
        if (!session_.job().step.uses[t].has_gradient)
          session_.ReadState(t, 0, shard, [](const Array&) {});
      }
    });
  }

  Trainer::State Adopt(const Manifest& manifest) {
    if (manifest.seed() != session_.seed())
      ranks_.Say(fmt::format("The run keeps its seed, {}", manifest.seed()));
    session_.set_seed(manifest.seed());
    if (manifest.rows() != order_.rows || manifest.shuffle() != order_.shuffle) {
      ranks_.Warn(fmt::format(
          "the run read {} rows, {}. It goes on from the same place in another order, so rows may "
          "repeat or be missed in this epoch",
          manifest.rows(), manifest.shuffle() ? "shuffled" : "in order"));
    }
    restored_place_ = {manifest.step(), manifest.epoch(), manifest.epoch_rows()};
    saved_step_ = newest_step_ = manifest.step();
    return {manifest.step(), manifest.updates(),
            LossScale{manifest.loss_scale(), manifest.steps_at_loss_scale()}};
  }

  void Write(const Trainer::State& state) {
    const Ranks::Activity activity = ranks_.Doing("Writing a checkpoint");
    session_.ChecksumBase();
    const OwnShards own = FindOwnShards(session_);
    Manifest manifest = DescribeJob(session_, own);
    const std::string draft = ranks_.OnFirst([&] { return folder_->NewDraft(); });
    Manifest::File own_file;
    ranks_.Together([&] { own_file = WriteOwnShards(session_, own, draft); });
    const std::vector<std::string> files = ranks_.world().Exchange(own_file.SerializeAsString());
    ranks_.OnFirst([&] {
      manifest.set_first_release(HasFirstParameters(session_.job().options));
      for (const auto& [name, values] : settings_) AddSetting(name, values, manifest);
      for (const std::string& file : files)
        PARTITA_CHECK(manifest.add_files()->ParseFromString(file));
      manifest.set_step(state.steps);
      manifest.set_updates(state.updates);
      manifest.set_loss_scale(state.loss_scale.value);
      manifest.set_steps_at_loss_scale(state.loss_scale.good_steps);
      manifest.set_seed(session_.seed());
      manifest.set_rows(order_.rows);
      manifest.set_shuffle(order_.shuffle);
      const DataPlace place =
          PlaceAtStep(state.steps, restored_place_, order_.rows, session_.job().batch);
      manifest.set_epoch(place.epoch);
      manifest.set_epoch_rows(place.rows);
      WriteManifest(draft, std::move(manifest));
      folder_->Publish(draft, state.steps);
      return "";
    });
  }

  Session& session_;
  const Ranks& ranks_;
  const CheckpointOptions options_;
  const DataOrder order_;
  const SettingValues settings_;
  // These two serve only the first rank.
  std::optional<CheckpointFolder> folder_;
  std::vector<int64_t> found_;
  // Where a resumed session reads the weights that stay off the device. It moves on to each new
  // checkpoint, as the old ones are removed.
  const std::shared_ptr<std::optional<CheckpointReader>> source_ =
      std::make_shared<std::optional<CheckpointReader>>();
  std::vector<int64_t> damaged_;  // Newer than the one that was restored.
  DataPlace restored_place_;
  std::optional<int64_t> saved_step_;  // Of the session's own state.
  int64_t newest_step_ = -1;           // In the folder.
};

Checkpoints::Checkpoints(Session& session, CheckpointOptions options, DataOrder order,
                         const SettingValues& settings)
    : impl_(std::make_unique<Impl>(session, std::move(options), order, settings)) {}

Checkpoints::~Checkpoints() = default;

std::optional<Trainer::State> Checkpoints::Restore() { return impl_->Restore(); }

const DataPlace& Checkpoints::restored_place() const { return impl_->restored_place(); }

void Checkpoints::Save(const Trainer::State& state) { impl_->Save(state, /*removes_old=*/true); }

void Checkpoints::Add(const Trainer::State& state) { impl_->Save(state, /*removes_old=*/false); }

}  // namespace partita
