#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "api/device.h"
#include "api/job.h"
#include "api/planning.h"
#include "api/ranks.h"
#include "runtime/data/dataset.h"
#include "runtime/executor.h"
#include "runtime/gather.h"

namespace partita {

// All that a job needs to get onto the running ranks.
struct RunOptions {
  JobOptions job;
  PlanningOptions planning;
  DeviceOptions device;
  // A safetensors file or folder, or "random". If empty, the model's own.
  std::string weights;
  bool defer_weights = false;  // The session starts without any, to be given a checkpoint's.
  bool validates = false;      // An evaluator will follow, for which the plan leaves room.
  uint64_t seed = 0;
  std::string dump_folder;
};

// The weights that no step changes, as far as a later run can read them again.
struct BaseWeights {
  std::string source;  // As RunOptions::weights.
  uint64_t seed = 0;   // Of random ones.
  // For each such parameter, of its values as float32, once they have been read for that.
  std::map<std::string, std::optional<uint32_t>> checksums;
};

// What the routers did in one training step, over the whole batch. Padding does not count.
struct RoutingReport {
  std::vector<std::vector<int64_t>> loads;  // For each routed layer, each expert's tokens.
  // Over all layers, as multiples of the even share.
  double fullest_expert = 0;
  double emptiest_expert = 0;
  double balance_loss = 0;  // Its part of the step's loss.
  int rounds = 0;           // The most that an exchange of tokens took; 0 if no token travels.
};

// A job on the running ranks: planned, lowered, and with its weights in place. All ranks must make
// the same calls. Errors that any rank can meet on its own come as SharedError on all.
class Session {
 public:
  // The ranks must outlive it. `device` is one that is open already, in place of the options'.
  Session(const Ranks& ranks, const RunOptions& options, const Purpose& purpose = {},
          const std::optional<RunningDevice>& device = std::nullopt);
  // Evaluates `trained`'s model, under its plan and in its memory. `trained` must outlive it.
  static Session EvaluatorOf(Session& trained) { return Session(trained, {.training = false}); }

  const Ranks& ranks() const { return ranks_; }
  const Job& job() const { return job_; }
  const Plan& plan() const { return plan_; }
  // The search's result with its prediction, and its summary. Only on the first rank.
  const PlanResult& planned() const { return planned_; }
  const std::string& summary() const { return summary_; }
  Backend& backend() const { return *device_.backend; }
  const Executor& executor() const { return *executor_; }
  Executor& executor() { return *executor_; }
  const Cluster& cluster() const { return cluster_; }

  // Sets the weights, each rank reading only its shards, and zeroes the optimizer's state.
  void LoadWeights(const WeightReader& weights);
  // The same, with those that the options name.
  void LoadWeights(const RunOptions& options);

  // Sets one parameter, whole, from values that every rank gives. The optimizer's state stays.
  void SetParameter(const std::string& name, const Array& values);
  // The same for a fixed parameter that is held in full precision, but it adds the values.
  void AddToParameter(const std::string& name, const Array& values);
  // For an evaluator, after steps: takes those weights that it does not share with `trained`.
  void FollowWeightsOf(Session& trained);

  // These two involve no other rank. Slot 0 is a parameter's weights, and the optimizer's moments
  // follow. The reader must stay valid, as fixed 16-bit weights are not kept in full precision.
  using StateReader = std::function<Array(const Tensor& parameter, int slot, const Shard& shard)>;
  void LoadState(StateReader state, bool with_moments = true);
  // Gives the elements in order, a few megabytes at a time. `shard` must be this rank's shard of
  // the optimizer's state, if it has one.
  void ReadState(TensorId parameter, int slot, const Shard& shard,
                 const std::function<void(const Array&)>& take) const;

  // It has no parameters unless the weights are those that the options name.
  const BaseWeights& base() const { return base_; }
  void set_base(BaseWeights base) { base_ = std::move(base); }
  // Reads the base again, for the checksums that it lacks.
  void ChecksumBase();

  // RunOptions::weights, as the session was given it.
  const std::string& weights_option() const { return weights_option_; }

  uint64_t seed() const { return seed_; }
  void set_seed(uint64_t seed) { seed_ = seed; }

  struct Batch {
    const Dataset& data;
    std::span<const int64_t> rows;  // As many as the job's batch; evaluation may have fewer.
    int64_t step = 0;               // Keys dropout.
  };
  // `next`, if given, is the next call's likely batch. It is read while the device works on this
  // one.
  Executor::Totals Run(const Batch& batch, const Executor::Settings& settings = {},
                       double seed_gradient = 1, const std::optional<Batch>& next = {});
  // Of the last Run. Nothing unless it trains a model with routers.
  const std::optional<RoutingReport>& routing() const { return routing_; }

  // Trained or not, in alphabetical order.
  std::vector<std::string> ParameterNames() const;
  // These give a whole tensor on the first rank, and nothing on the others.
  // A parameter's master weights as they are now, or only some of their rows. With `outer`,
  // the rows are those of the tensor at these indices along the first axes, such as one expert's.
  std::optional<Array> Parameter(const std::string& name, const std::optional<Span>& rows = {},
                                 const std::vector<int64_t>& outer = {});
  // What the last step stored, if it did. A parameter's gradient is the raw sum. Each can be taken
  // once.
  std::optional<Array> TakeStored(TensorId tensor, bool is_gradient = false);

 private:
  // A batch that was read ahead.
  struct Fed {
    const Dataset* data = nullptr;
    std::vector<int64_t> rows;
    int64_t step = 0;
    uint64_t seed = 0;

    bool operator==(const Fed&) const = default;
  };

  Session(Session& trained, const Purpose& purpose);

  void MakePlan(const RunOptions& options);
  void Search(const RunOptions& options);
  void Start(const Session* lender);
  Executor::Loan LoanFor(const StepGraph& step, const Program& program) const;
  WeightReader ChooseWeights(const RunOptions& options) const;
  void LoadChosenWeights(const WeightReader& weights, const RunOptions& options);
  TensorId ParameterNamed(const std::string& name) const;
  Array Given(const Tensor& parameter, int slot, const Shard& shard) const;
  void WriteState(const ParameterBuffers& buffers, const StateReader& state, int slots);
  const ParameterBuffers* BuffersOf(TensorId parameter) const;
  Array ReadLoad(const Executor::Load& load, const Batch& batch) const;
  void FeedBatch(const Batch& batch, bool same_rows);

  const Ranks& ranks_;
  uint64_t seed_;
  std::string weights_option_;
  Job job_;
  RunningDevice device_;
  Cluster cluster_;
  Plan plan_;
  PlanResult planned_;
  std::string summary_;
  StateReader loaded_;
  BaseWeights base_;
  std::map<std::string, Array> replaced_;  // What SetParameter put in the place of some of that.
  std::unique_ptr<Executor> executor_;
  std::optional<Fed> fed_;
  std::optional<RoutingReport> routing_;
  std::map<std::string, TensorId> parameters_;
  std::set<std::string> unshared_;  // An evaluator's parameters of which any rank has its own copy.
  std::map<std::pair<TensorId, bool>, std::vector<ShardValues>> stored_;
};

}  // namespace partita
