#include "runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "graph/arithmetic.h"
#include "program/passes/arena.h"
#include "runtime/rounds.h"

namespace partita {
namespace {

// Fewer steps are launched as quickly one by one.
constexpr size_t kLeastStepsInStretch = 3;

bool IsLocal(const Step& step) {
  return !step.in_rounds && !std::holds_alternative<TrafficStep>(step.action) &&
         !std::holds_alternative<HostCopyStep>(step.action) &&
         !std::holds_alternative<WaitStep>(step.action) &&
         !std::holds_alternative<RoundsStep>(step.action);
}

}  // namespace

struct Executor::Pass {
  const StoreHandler& on_store;
  size_t loads = 0;  // So far.
  ScheduleEntry entry;
  int round = 0;  // Of the exchange whose steps are running.
  bool launching = false;
  int under_way = 0;  // Requests.
  std::chrono::steady_clock::time_point polled;
};

Executor::Executor(Program program, Backend& backend, DType seed_type, const Loan& loan)
    : program_(std::move(program)),
      backend_(backend),
      seed_type_(seed_type),
      requests_(program_.requests),
      rounds_(std::make_unique<RoundKeeper>(program_)) {
  for (const Segment& segment : program_.segments) {
    std::vector<Prepared>& steps = segments_.emplace_back();
    for (const Step& step : segment.steps)
      steps.push_back({&step, kernels_.Prepare(step, backend)});
  }
  // Only now, as preparing may time algorithms on memory of its own.
  PlaceBuffers(loan);
  workspace_ = loan.workspace;
  if (workspace_bytes() > std::ssize(workspace_)) {
    own_workspace_ = backend.Allocate(workspace_bytes());
    workspace_ = {own_workspace_.get(), static_cast<size_t>(workspace_bytes())};
  }
  for (const auto& [buffer, value, shard] : program_.constants)
    Write(buffer, ExtractShard(value, shard));
  std::vector<int64_t> load_bytes;
  for (const auto [segment, microbatch, with_next] : program_.schedule) {
    for (const Step& step : program_.segments[segment].steps) {
      if (const auto* load = std::get_if<LoadStep>(&step.action)) {
        loads_.push_back({load->tensor, load->shard, program_.first_rows[microbatch]});
        load_bytes.push_back(program_.buffers[step.writes[0]].bytes);
      }
    }
  }
  feed_ = backend.MakeFeed(load_bytes);
}

Executor::~Executor() = default;

// Only what is not lent is allocated: the persistent buffers one after the other, then the scratch.
void Executor::PlaceBuffers(const Loan& loan) {
  const int64_t scratch_offset = program_.scratch_offset;
  int64_t own_bytes = 0;
  std::vector<int64_t> own_offsets(program_.buffers.size());
  for (BufferId b = 0; b < std::ssize(program_.buffers); ++b) {
    if (!program_.buffers[b].persistent || IsOnHost(b) || loan.persistent.contains(b)) continue;
    own_offsets[b] = own_bytes;
    own_bytes += RoundUp(program_.buffers[b].bytes, kArenaAlignment);
  }
  const int64_t scratch_bytes = program_.arena_bytes - scratch_offset;
  const bool borrows = std::ssize(loan.scratch) >= std::max<int64_t>(scratch_bytes, 1);
  arena_bytes_ = own_bytes + (borrows ? 0 : scratch_bytes);
  arena_ = backend_.Allocate(arena_bytes_);
  if (program_.host_bytes > 0) host_arena_ = backend_.AllocateOnHost(program_.host_bytes);
  scratch_ = borrows ? loan.scratch : std::span(arena_.get() + own_bytes, scratch_bytes);
  for (BufferId b = 0; b < std::ssize(program_.buffers); ++b) {
    const Buffer& buffer = program_.buffers[b];
    // A buffer that no step uses has no offset.
    addresses_.push_back(loan.persistent.contains(b) ? loan.persistent.at(b)
                         : IsOnHost(b)               ? host_arena_.get() + buffer.offset
                         : buffer.persistent
                             ? arena_.get() + own_offsets[b]
                             : scratch_.data() +
                                   std::max<int64_t>(buffer.offset - scratch_offset, 0));
  }
}

bool Executor::IsOnHost(BufferId buffer) const {
  return program_.buffers[buffer].space == MemorySpace::kHost;
}

void Executor::Join(World& world, std::shared_ptr<Connections> connections) {
  world_ = &world;
  connections_ = std::move(connections);
  for (const std::vector<int>& ranks : program_.groups)
    communicators_.push_back(connections_->groups.at(ranks).get());

  // NCCL wants a collective to be recorded by all of its ranks or by none.
  records_ = backend_.Records();
  for (const std::string& obstacle : world.Exchange(records_ ? RecordingObstacle() : "")) {
    if (obstacle.empty() || !records_) continue;
    records_ = false;
    recording_notice_ = "Each kernel is launched on its own, with no graph, as " + obstacle;
  }
  // Ranks that have no exchange launch their traffic as the others do.
  const std::vector<std::string> exchanges = world.Exchange(program_.exchanges.empty() ? "" : "1");
  if (!records_ || std::ranges::all_of(exchanges, &std::string::empty)) return;
  stretches_.resize(program_.schedule.size());
  recording_notice_ =
      "Tokens travel by counts that the host reads, so graphs hold only the kernels between "
      "collectives, and all traffic is launched on its own";
}

std::string Executor::RecordingObstacle() const {
  // Each step of a recording takes some of the device's memory, outside the arena.
  constexpr size_t kMostSteps = 50'000;
  size_t steps = 0;
  for (const ScheduleEntry& entry : program_.schedule) {
    for (const Step& step : program_.segments[entry.segment].steps) {
      steps += step.in_rounds ? 0 : 1;
      if (std::holds_alternative<StoreStep>(step.action))
        return "the host reads tensors during the step";
    }
  }
  if (steps > kMostSteps) return fmt::format("a rank has over {} kernels in a step", kMostSteps);
  return backend_.RecordingObstacle();
}

std::byte* Executor::AddressOf(BufferId buffer, int microbatch) const {
  const Buffer& place = program_.buffers[buffer];
  return addresses_[buffer] + (place.OffsetFor(microbatch) - place.offset);
}

// A step waits for all its copies, so between steps the host's arena is plain memory.
void Executor::Write(BufferId buffer, const Array& values) {
  PARTITA_CHECK(values.bytes() == program_.buffers[buffer].bytes);
  if (IsOnHost(buffer)) {
    std::memcpy(AddressOf(buffer), values.data(), values.bytes());
  } else if (values.bytes() > 0) {
    backend_.Upload(values.data(), AddressOf(buffer), values.bytes());
  }
}

void Executor::Clear(BufferId buffer) {
  const int64_t bytes = program_.buffers[buffer].bytes;
  void* const address = AddressOf(buffer);
  if (IsOnHost(buffer)) {
    std::memset(address, 0, bytes);
  } else if (bytes > 0) {
    backend_.PrepareFill(0, DType::kBool, bytes)->Run({}, {&address, 1}, nullptr);
  }
}

Array Executor::Read(BufferId buffer, DType dtype, Shape shape, int64_t first_element) const {
  Array values(dtype, std::move(shape));
  const int64_t offset = first_element * SizeOf(dtype);
  PARTITA_CHECK(offset + values.bytes() <= program_.buffers[buffer].bytes);
  if (values.bytes() == 0) return values;
  if (IsOnHost(buffer)) {
    std::memcpy(values.data(), AddressOf(buffer) + offset, values.bytes());
  } else {
    backend_.Download(AddressOf(buffer) + offset, values.data(), values.bytes());
  }
  return values;
}

Executor::Totals Executor::Run(const Settings& settings, double seed, const StoreHandler& on_store,
                               const std::function<void()>& meanwhile) {
  PARTITA_CHECK(communicators_.size() == program_.groups.size());
  backend_.Upload(settings.data(), AddressOf(program_.settings), sizeof(settings));
  double converted = 0;
  ConvertElements(&seed, DType::kFloat64, &converted, seed_type_, 1);
  backend_.Upload(&converted, AddressOf(program_.seed), SizeOf(seed_type_));

  most_rounds_ = 0;
  if (replay_ && !stopwatch_) {
    replay_();
  } else {
    QueueStep(on_store);
  }
  if (meanwhile) meanwhile();
  Totals totals{};
  backend_.Download(AddressOf(program_.totals), totals.data(), sizeof(totals));
  if (stopwatch_) {
    ReadTimings();
  } else if (records_ && !replay_) {
    // By now the libraries have loaded their kernels, chosen among them and linked their ranks.
    if (stretches_.empty()) {
      replay_ = backend_.Record([this] { QueueStep({}); });
    } else {
      RecordStretches();
      replay_ = [this] { QueueStep({}); };
    }
  }
  return totals;
}

void Executor::RecordStretches() {
  const StoreHandler no_stores;
  Pass pass{no_stores};
  for (size_t e = 0; e < stretches_.size(); ++e) {
    pass.entry = program_.schedule[e];
    const std::span<const Prepared> steps = segments_[pass.entry.segment];
    for (size_t first = 0, end = 0; first < steps.size(); first = end + 1) {
      size_t loads = 0;
      for (end = first; end < steps.size() && IsLocal(*steps[end].step); ++end)
        loads += std::holds_alternative<LoadStep>(steps[end].step->action) ? 1 : 0;
      const auto work = [this, start = pass, local = steps.subspan(first, end - first)] {
        Pass own = start;
        for (const Prepared& prepared : local) RunStep(prepared, own);
      };
      if (end - first >= kLeastStepsInStretch)
        stretches_[e][first] = {end - first, loads, backend_.Record(work)};
      pass.loads += loads;
    }
  }
}

void Executor::RefreshWeights() {
  if (program_.refresh == kNone) return;
  std::unique_ptr<Stopwatch> untimed = std::move(stopwatch_);
  const StoreHandler no_stores;
  Pass pass{no_stores};
  QueueEntry({program_.refresh}, {}, pass);
  backend_.Synchronize();
  stopwatch_ = std::move(untimed);
}

void Executor::QueueStep(const StoreHandler& on_store) {
  Pass pass{on_store};
  const Stretches none;
  for (size_t e = 0; e < program_.schedule.size(); ++e)
    QueueEntry(program_.schedule[e], stretches_.empty() || stopwatch_ ? none : stretches_[e], pass);
  PARTITA_CHECK(pass.under_way == 0);
}

void Executor::QueueEntry(const ScheduleEntry& entry, const Stretches& stretches, Pass& pass) {
  pass.entry = entry;
  const std::vector<Prepared>& steps = segments_[entry.segment];
  for (size_t s = 0; s < steps.size();) {
    if (const auto recorded = stretches.find(s); recorded != stretches.end()) {
      recorded->second.replay();
      pass.loads += recorded->second.loads;
      s += recorded->second.steps;
      continue;
    }
    const Prepared& prepared = steps[s++];
    if (prepared.step->in_rounds) continue;
    if (stopwatch_) stopwatch_->Mark();
    RunStep(prepared, pass);
    if (stopwatch_) stopwatch_->Mark();
    if (prepared.kernel != nullptr && pass.under_way > 0) PollIfDue(pass);
  }
}

void Executor::SetTimed(bool timed) { stopwatch_ = timed ? backend_.MakeStopwatch() : nullptr; }

void Executor::ReadTimings() {
  const std::vector<double> marks = stopwatch_->Read();
  auto mark = marks.begin();
  timings_.clear();
  for (const auto [segment, microbatch, with_next] : program_.schedule) {
    for (const Prepared& prepared : segments_[segment]) {
      if (prepared.step->in_rounds) continue;
      timings_.push_back({prepared.step, segment, microbatch, mark[0], mark[1]});
      mark += 2;
    }
  }
}

void Executor::RunStep(const Prepared& prepared, Pass& pass) {
  const Step& step = *prepared.step;
  reads_.clear();
  writes_.clear();
  for (const BufferId buffer : step.reads)
    reads_.push_back(AddressOf(buffer, pass.entry.microbatch));
  for (const BufferId buffer : step.writes)
    writes_.push_back(AddressOf(buffer, pass.entry.microbatch));

  if (prepared.kernel != nullptr) {
    prepared.kernel->Run(reads_, writes_, workspace_.data());
  } else if (const auto* traffic = std::get_if<TrafficStep>(&step.action)) {
    Communicator& group = *communicators_[traffic->group];
    if (!pass.launching) group.BeginLaunch();
    requests_[traffic->request].push_back(
        traffic->exchange == kNone
            ? StartTraffic(*traffic, group)
            : rounds_->Start(*traffic, pass.entry.microbatch, pass.round, group, reads_, writes_));
    pass.launching = program_.JoinsNext(pass.entry, step);
    if (!pass.launching) group.EndLaunch();
    ++pass.under_way;
  } else if (const auto* copy = std::get_if<HostCopyStep>(&step.action)) {
    requests_[copy->request].push_back(StartHostCopy(*copy));
    ++pass.under_way;
  } else if (const auto* wait = std::get_if<WaitStep>(&step.action)) {
    requests_[wait->request].front()->Wait();
    requests_[wait->request].pop_front();
    --pass.under_way;
  } else if (const auto* store = std::get_if<StoreStep>(&step.action)) {
    const Array values(store->dtype, store->shard.LocalShape());
    backend_.Download(reads_[0], values.data(), values.bytes());
    pass.on_store(*store, program_.first_rows[pass.entry.microbatch], values);
  } else if (std::holds_alternative<RoundsStep>(step.action)) {
    RunRoundsStep(prepared, pass);
  } else {
    feed_->Take(pass.loads++, writes_[0]);
  }
}

void Executor::RunRoundsStep(const Prepared& prepared, Pass& pass) {
  const auto [kind, exchange] = std::get<RoundsStep>(prepared.step->action);
  const int microbatch = pass.entry.microbatch;
  if (kind == RoundsStep::Kind::kDivide) {
    rounds_->Divide(exchange, microbatch, backend_, reads_[0]);
    most_rounds_ = std::max(most_rounds_, rounds_->CountOf(exchange, microbatch));
  } else if (kind == RoundsStep::Kind::kBegin) {
    for (pass.round = 1; pass.round < rounds_->CountOf(exchange, microbatch); ++pass.round) {
      for (const Prepared* next = &prepared + 1; next->step->in_rounds; ++next)
        RunStep(*next, pass);
    }
    pass.round = 0;
  }
}

// MPI moves a long message only while its sender is inside a call, so without this the receiver
// would wait until the sender had nothing left to compute.
void Executor::PollIfDue(Pass& pass) {
  constexpr std::chrono::microseconds kInterval(200);
  if (std::chrono::steady_clock::now() - pass.polled < kInterval) return;
  world_->Poll();
  pass.polled = std::chrono::steady_clock::now();
}

std::unique_ptr<Request> Executor::StartHostCopy(const HostCopyStep& copy) {
  if (copy.to_host) {
    return backend_.StartDownload(reads_[0], static_cast<std::byte*>(writes_[0]) + copy.host_offset,
                                  copy.bytes);
  }
  return backend_.StartUpload(static_cast<const std::byte*>(reads_[0]) + copy.host_offset,
                              writes_[0], copy.bytes);
}

std::unique_ptr<Request> Executor::StartTraffic(const TrafficStep& traffic, Communicator& group) {
  switch (traffic.kind) {
    case TrafficKind::kAllReduce:
      return group.AllReduce(writes_[0], traffic.sent[0], traffic.dtype, traffic.reduction);
    case TrafficKind::kAllGather:
      return group.AllGather(reads_[0], writes_[0], traffic.received, traffic.dtype);
    case TrafficKind::kReduceScatter:
      return group.ReduceScatter(reads_[0], writes_[0], traffic.sent, traffic.dtype,
                                 traffic.reduction);
    case TrafficKind::kAllToAll:
      return group.AllToAll(reads_[0], traffic.sent, writes_[0], traffic.received, traffic.dtype);
    case TrafficKind::kSend: return group.Send(reads_[0], traffic.Bytes(), traffic.peer);
    case TrafficKind::kReceive: break;
  }
  return group.Receive(writes_[0], traffic.Bytes(), traffic.peer);
}

}  // namespace partita
