#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "program/program.h"

namespace partita {

// Appends steps to a Program's newest segment. Steps on no elements are left out.
class ProgramBuilder {
 public:
  // A buffer taken as a flat vector.
  struct Flat {
    BufferId buffer = kNone;
    DType dtype = DType::kFloat32;
  };

  explicit ProgramBuilder(int rank) { program_.rank = rank; }

  Program& program() { return program_; }
  void StartSegment(Phase phase, int chunk = 0, int variant = 0, int peer_chunk = kNone);
  // Labels the steps that follow.
  void SetOperator(int32_t op) { op_ = op; }
  void SetOnce(bool once) { once_ = once; }

  BufferId NewBuffer(int64_t bytes, MemoryKind kind = MemoryKind::kTemporary);
  BufferId NewPersistent(int64_t bytes, MemoryKind kind);
  BufferId Constant(const Array& value, const Shard& shard);
  // Says, on all ranks of a stage, that only some of them may go on to read a buffer.
  void Expose(BufferId buffer) { exposed_.push_back(buffer); }
  const std::vector<BufferId>& exposed() const { return exposed_; }
  // Without its padding.
  int64_t BytesOf(BufferId buffer) const;
  // Lengthens a buffer to `bytes`, for a kernel that writes past what the others read.
  void AddPadding(BufferId buffer, int64_t bytes);

  void Kernel(std::shared_ptr<const Call> call, std::vector<BufferId> reads,
              std::vector<BufferId> writes);
  void LimitedKernel(RowLimit limit, std::vector<BufferId> reads, std::vector<BufferId> writes);
  // An operator that is no view: its kernel, or copies if it only moves elements.
  void Operate(std::shared_ptr<const Call> call, std::vector<BufferId> inputs,
               std::vector<BufferId> outputs);
  void FlatKernel(std::string_view op, Attributes attributes, const std::vector<Flat>& inputs,
                  const std::vector<Flat>& outputs);
  void Copy(const StridedCopy& copy, DType dtype, BufferId from, BufferId to);
  void CopyAll(Flat from, BufferId to);
  // Copies and converts into `to`.
  void Cast(Flat from, Flat to);
  // `from` itself if it has that type.
  BufferId CastTo(Flat from, DType dtype, MemoryKind kind = MemoryKind::kTemporary);
  void Fill(Flat buffer, double value);
  BufferId Load(TensorId tensor, DType dtype, Shard shard);
  void Store(StoreStep store, BufferId buffer);

  // Either buffer may be kNone. Returns the request.
  int Start(TrafficStep traffic, std::vector<int> ranks, BufferId read, BufferId written);
  // The traffic that `work` starts comes after its other steps, as one launch for each group. So
  // it must not wait for any of that.
  void Launch(const std::function<void()>& work);
  void Wait(int request);

  // Returns an index into Program::exchanges.
  int NewExchange(std::vector<int> ranks, const ExchangeRoom& room, int priced_rounds);
  // `counts` holds what each member has for each.
  void DivideIntoRounds(int exchange, BufferId counts);
  // Starts an all-to-all of the traffic's exchange. Returns the request.
  int StartRows(TrafficStep traffic, std::vector<BufferId> reads, std::vector<BufferId> writes);
  // The steps of `work` run once for each round of the exchange but the first. They must wait for
  // all traffic that they start, and no buffer that they make outlives its round.
  void FurtherRounds(int exchange, const std::function<void()>& work);

 private:
  int GroupOf(std::vector<int> ranks);
  int StartIn(int group, TrafficStep traffic, std::vector<BufferId> reads,
              std::vector<BufferId> writes);
  void Add(Step step);
  int64_t CountOf(Flat flat) const { return BytesOf(flat.buffer) / SizeOf(flat.dtype); }

  Program program_;
  int32_t op_ = kNone;
  bool once_ = false;
  std::map<std::vector<int>, int> groups_;
  std::optional<std::vector<Step>> held_back_;  // Inside Launch.
  std::map<std::pair<const void*, Shape>, BufferId> constants_;
  // By operator, and the operands' types and counts. Calls that are shared are priced once.
  std::map<std::pair<std::string, Shape>, std::vector<std::shared_ptr<const Call>>> flat_calls_;
  std::vector<BufferId> exposed_;
  std::map<BufferId, int64_t> unpadded_bytes_;
  std::vector<Step> waits_;  // For each request. A wait keeps its traffic's buffers alive.
};

}  // namespace partita
