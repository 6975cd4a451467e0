#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cost_model/split_attention.h"
#include "program/lower/local_arrays.h"
#include "program/lower/reshard_lowering.h"

namespace partita {

// Traffic that has started.
struct SequenceTransfer {
  // Where it takes several collectives, this waits for one and starts the next.
  std::function<void()> advance;
  std::function<std::vector<LocalArray>()> finish;
};

// What passes between the ranks that share a sequence in attention. All of them must make the same
// calls. Arrays have their tokens along their second dimension.
class SequenceTraffic {
 public:
  // It keeps references to all of these.
  SequenceTraffic(const SplitAttention& split, const Stage& stage, ProgramBuilder& builder,
                  ReshardLowering& reshard, LocalArrays& arrays);

  // The positions that this rank holds, and those that its mirror does.
  const Span& own() const { return spans_[place_]; }
  const Span& mirror() const { return spans_[MirrorPlace()]; }
  // The position at which nearby keys begin.
  int64_t first_nearby() const { return NearbyOf(place_).begin; }

  // Gives the mirror these arrays, for the like of `tokens` tokens.
  SequenceTransfer Swap(const std::vector<LocalArray>& given, int64_t tokens);
  // From this rank's keys and values of one round, to those that its calls read.
  SequenceTransfer FetchKeys(const std::vector<LocalArray>& held);
  // The reverse, which adds up what the ranks have for each key.
  SequenceTransfer ReturnGradients(const std::vector<LocalArray>& gradients);

 private:
  struct Parcel {
    int place = 0;  // Of the member at the other end.
    LocalArray array;
  };

  int MirrorPlace() const { return split_.members - 1 - place_; }
  KeyRange NearbyOf(int place) const;
  // Those of one member's keys that are near another's queries.
  KeyRange Shared(int holder, int reader) const;

  // One all-to-all, of parcels in the order of their places. It returns what ends it.
  std::function<void()> Exchange(const std::vector<Parcel>& sent,
                                 const std::vector<Parcel>& received);
  SequenceTransfer Reshard(const std::vector<LocalArray>& from, MoveKind kind);
  SequenceTransfer FetchNearby(const std::vector<LocalArray>& held);
  SequenceTransfer ReturnNearby(const std::vector<LocalArray>& gradients);

  const SplitAttention& split_;
  ProgramBuilder& builder_;
  ReshardLowering& reshard_;
  LocalArrays& arrays_;
  const std::vector<int> ranks_;
  const int place_;
  Layout layout_;            // Of a tensor whose second factor is the sequence.
  std::vector<Span> spans_;  // For each place.
};

}  // namespace partita
