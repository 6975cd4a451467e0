#include "runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "cost_model/device_manager.h"

namespace partita {

struct Executor::Pass {
  std::span<const Array> loaded;  // Those still to come.
  const StoreHandler& on_store;
  int microbatch = 0;
  int under_way = 0;  // Requests.
  std::chrono::steady_clock::time_point polled;
};

Executor::Executor(Program program, Backend& backend, DType seed_type)
    : program_(std::move(program)),
      backend_(backend),
      seed_type_(seed_type),
      arena_(backend.Allocate(program_.arena_bytes)),
      requests_(program_.requests) {
  for (const Segment& segment : program_.segments) {
    std::vector<Prepared>& steps = segments_.emplace_back();
    for (const Step& step : segment.steps) steps.push_back({&step, Prepare(step)});
  }
  for (const auto& kernel : kernels_)
    workspace_bytes_ = std::max(workspace_bytes_, kernel->WorkspaceBytes());
  if (workspace_bytes_ > 0) workspace_ = backend.Allocate(workspace_bytes_);
  for (const auto& [buffer, value, shard] : program_.constants)
    Write(buffer, ExtractShard(value, shard));
  for (const auto [segment, microbatch] : program_.schedule) {
    for (const Step& step : program_.segments[segment].steps) {
      if (const auto* load = std::get_if<LoadStep>(&step.action)) {
        loads_.push_back({load->tensor, load->shard, program_.first_rows[microbatch]});
      }
    }
  }
}

Kernel* Executor::Prepare(const Step& step) {
  const auto keep = [&](std::unique_ptr<Kernel> kernel) {
    return kernels_.emplace_back(std::move(kernel)).get();
  };
  if (const auto* kernel = std::get_if<KernelStep>(&step.action)) {
    Kernel*& known = kernel_of_call_[kernel->call.get()];
    return known != nullptr ? known : known = keep(backend_.Prepare(*kernel->call));
  }
  if (const auto* copy = std::get_if<CopyStep>(&step.action))
    return keep(backend_.PrepareCopy(copy->copy, copy->dtype));
  if (const auto* fill = std::get_if<FillStep>(&step.action))
    return keep(backend_.PrepareFill(fill->value, fill->dtype, fill->count));
  return nullptr;
}

void Executor::Connect(World& world) {
  world_ = &world;
  std::vector<int> order = RankRange(program_.groups.size());
  std::ranges::sort(order, {}, [&](int g) -> const Group& { return program_.groups[g]; });
  communicators_.resize(order.size());
  for (const int g : order)
    communicators_[g] = backend_.Connect(world.Group(program_.groups[g].ranks));
}

std::byte* Executor::AddressOf(BufferId buffer, int microbatch) const {
  return arena_.get() + program_.buffers[buffer].OffsetFor(microbatch);
}

void Executor::Write(BufferId buffer, const Array& values) {
  PARTITA_CHECK(values.bytes() == program_.buffers[buffer].bytes);
  if (values.bytes() > 0) backend_.Upload(values.data(), AddressOf(buffer), values.bytes());
}

Array Executor::Read(BufferId buffer, DType dtype, Shape shape) const {
  Array values(dtype, std::move(shape));
  PARTITA_CHECK(values.bytes() == program_.buffers[buffer].bytes);
  if (values.bytes() > 0) backend_.Download(AddressOf(buffer), values.data(), values.bytes());
  return values;
}

Executor::Totals Executor::Run(const Settings& settings, double seed, std::span<const Array> loaded,
                               const StoreHandler& on_store) {
  PARTITA_CHECK(loaded.size() == loads_.size() && communicators_.size() == program_.groups.size());
  backend_.Upload(settings.data(), AddressOf(program_.settings), sizeof(settings));
  double converted = 0;
  ConvertElements(&seed, DType::kFloat64, &converted, seed_type_, 1);
  backend_.Upload(&converted, AddressOf(program_.seed), SizeOf(seed_type_));

  Pass pass{loaded, on_store};
  for (const auto [segment, microbatch] : program_.schedule) {
    pass.microbatch = microbatch;
    for (const Prepared& prepared : segments_[segment]) RunStep(prepared, pass);
  }
  PARTITA_CHECK(pass.under_way == 0);
  Totals totals{};
  backend_.Download(AddressOf(program_.totals), totals.data(), sizeof(totals));
  return totals;
}

void Executor::RunStep(const Prepared& prepared, Pass& pass) {
  const Step& step = *prepared.step;
  reads_.clear();
  writes_.clear();
  for (const BufferId buffer : step.reads) reads_.push_back(AddressOf(buffer, pass.microbatch));
  for (const BufferId buffer : step.writes) writes_.push_back(AddressOf(buffer, pass.microbatch));

  if (prepared.kernel != nullptr) {
    prepared.kernel->Run(reads_, writes_, workspace_.get());
    if (pass.under_way > 0) PollIfDue(pass);
  } else if (const auto* traffic = std::get_if<TrafficStep>(&step.action)) {
    requests_[traffic->request].push_back(StartTraffic(*traffic));
    ++pass.under_way;
  } else if (const auto* wait = std::get_if<WaitStep>(&step.action)) {
    requests_[wait->request].front()->Wait();
    requests_[wait->request].pop_front();
    --pass.under_way;
  } else if (const auto* store = std::get_if<StoreStep>(&step.action)) {
    const Array values(store->dtype, store->shard.LocalShape());
    backend_.Download(reads_[0], values.data(), values.bytes());
    pass.on_store(*store, program_.first_rows[pass.microbatch], values);
  } else {
    const Array& values = pass.loaded.front();
    PARTITA_CHECK(values.bytes() == program_.buffers[step.writes[0]].bytes);
    backend_.Upload(values.data(), writes_[0], values.bytes());
    pass.loaded = pass.loaded.subspan(1);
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

std::unique_ptr<Request> Executor::StartTraffic(const TrafficStep& traffic) {
  Communicator& group = *communicators_[traffic.group];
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
    case TrafficKind::kSend: return group.Send(reads_[0], traffic.Bytes(), 1);
    case TrafficKind::kReceive: break;
  }
  return group.Receive(writes_[0], traffic.Bytes(), 0);
}

}  // namespace partita
