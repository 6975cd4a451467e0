// Trains one model under many plans on two ranks, in turns, and prints a line of JSON for each.
// All plans live in one process, so that the turns are short beside the machine's changes of pace.
#include <algorithm>
#include <iostream>
#include <list>
#include <numeric>

#include "api/data.h"
#include "api/trainer.h"
#include "cost_model/fit/median.h"
#include "io/byte_size.h"
#include "runtime/comm/mpi_world.h"

namespace partita {
namespace {

// A step that is shorter than this gains from what the one before it left in the cache.
constexpr double kTurnSeconds = 0.08;
// A plan this slow sits out every other round.
constexpr double kSlowSeconds = 0.2;
// Plans within this factor of the fastest take more turns, as a few percent decide among them.
constexpr double kContenders = 1.2;
constexpr int kMoreTurns = 3;

std::vector<std::pair<std::string, SearchOptions>> Plans() {
  const auto named = [](const char* name) { return SearchOptions{ParseStrategy(name)}; };
  const auto pipeline = [](const char* name, int microbatches, ScheduleKind schedule) {
    return SearchOptions{ParseStrategy(name), 2, microbatches, schedule};
  };
  return {{"auto", named("auto")},
          {"data", named("data")},
          {"fsdp", named("fsdp")},
          {"zero-1", named("grid:dp=2,zero=1")},
          {"tensor", named("grid:tp=2")},
          {"gpipe", pipeline("grid:pp=2", 2, ScheduleKind::kGPipe)},
          {"1f1b", pipeline("grid:pp=2", 4, ScheduleKind::k1F1B)},
          {"zero-bubble", pipeline("auto", 4, ScheduleKind::kZeroBubble)},
          {"random:1", named("random:1")},
          {"random:2", named("random:2")}};
}

class Entrant {
 public:
  Entrant(std::string name, const Ranks& ranks, const RunOptions& run)
      : name_(std::move(name)),
        session_(ranks, run, {}),
        data_(Dataset::Synthetic(DataFieldsOf(session_.job()), session_.job().batch, run.seed)),
        rows_(session_.job().batch),
        trainer_(session_, {.learning_rate = {1e-5}}, 1) {
    std::iota(rows_.begin(), rows_.end(), 0);
    Step();
  }

  void TakeTurn() {
    const double first = Step();
    if (first > kTurnSeconds) {
      seconds_.push_back(first);
      return;
    }
    double spent = first;
    while (spent <= kTurnSeconds) spent += seconds_.emplace_back(Step());
  }

  bool fits() const { return session_.ranks().Largest(session_.planned().fits ? 1 : 0) > 0; }
  double seconds() const { return Median(seconds_); }

  std::string Json() const {
    const PlanResult& planned = session_.planned();
    return fmt::format(R"({{"plan": "{}", "fits": {}, "stages": {}, "microbatches": {}, )"
                       R"("predicted": {}, "measured": {}, "steps": {}}})",
                       name_, planned.fits, planned.plan.layouts.size(), planned.plan.microbatches,
                       planned.prediction.step_seconds, seconds(), seconds_.size());
  }

 private:
  // The slower rank's time, so that both decide alike.
  double Step() {
    return session_.ranks().Largest(trainer_.Step(data_, rows_, rows_).seconds * 1e9) / 1e9;
  }

  const std::string name_;
  Session session_;
  const Dataset data_;
  std::vector<int64_t> rows_;
  Trainer trainer_;
  std::vector<double> seconds_;
};

void Measure(const Ranks& ranks, RunOptions run, int64_t memory_limit, int rounds) {
  std::list<Entrant> entrants;
  for (const auto& [name, search] : Plans()) {
    run.planning.search = search;
    run.planning.search.memory_limit = memory_limit;
    entrants.emplace_back(name, ranks, run);
  }
  for (int round = 0; round < rounds; ++round) {
    for (Entrant& entrant : entrants) {
      if (round % 2 == 0 || entrant.seconds() < kSlowSeconds) entrant.TakeTurn();
    }
  }
  double fastest = entrants.front().seconds();
  for (const Entrant& entrant : entrants) {
    if (entrant.fits()) fastest = std::min(fastest, entrant.seconds());
  }
  std::vector<Entrant*> contenders;
  for (Entrant& entrant : entrants) {
    if (&entrant == &entrants.front() ||
        (entrant.fits() && entrant.seconds() < kContenders * fastest))
      contenders.push_back(&entrant);
  }
  for (int round = 0; round < kMoreTurns * rounds && contenders.size() > 1; ++round) {
    for (Entrant* contender : contenders) contender->TakeTurn();
  }
  for (const Entrant& entrant : entrants) {
    if (ranks.is_first()) std::cout << entrant.Json() << '\n';
  }
}

}  // namespace
}  // namespace partita

int main(int argc, char** argv) {
  using partita::DeviceOptions;
  if (argc != 6 && argc != 7) {
    std::cerr << "usage: mpirun -np 2 measure CLUSTER ROUNDS MODEL MEMORY_LIMIT BATCH [SEQUENCE]\n";
    return 2;
  }
  const auto world = partita::JoinMpiWorld();
  try {
    partita::RunOptions run{.job = {partita::ModelFile(argv[3]), {.batch = std::stoi(argv[5])}},
                            .planning = {.cluster = argv[1]},
                            .device = {DeviceOptions::Kind::kCpu, /*threads=*/1},
                            .weights = "random"};
    if (argc == 7) run.job.model.sequence = std::stoi(argv[6]);
    partita::Measure(partita::Ranks(*world), run, partita::ParseByteSize(argv[4]),
                     std::max(std::stoi(argv[2]), 1));
  } catch (const std::exception& error) {
    std::cerr << "measure: " << error.what() << '\n';
    world->Abort(partita::ExitStatusOf(error));
  }
  return 0;
}
