#pragma once

// What it costs to keep a device's data in the host's memory.

#include <cstdint>

#include "cost_model/cluster.h"

namespace partita {

// State on the host passes through the device in pieces of at most so many elements.
inline constexpr int64_t kMostPieceElements = int64_t{1} << 24;
// So many buffers of that size are on their way in each direction.
inline constexpr int kPiecesUnderWay = 4;
// About the most that this takes of the device, with the piece that is being updated and the gaps.
inline constexpr int64_t kStagingBytes = (2 * kPiecesUnderWay + 8) * kMostPieceElements * 4;

// Whether the device has memory of its own, and the cluster describes its host. Only then may the
// search offload unasked.
bool HasHost(const Device& device);

// One copy in either direction. `both_ways` says that the other direction is in use meanwhile.
double HostCopySeconds(const Device& device, double bytes, bool both_ways);

// What a rank may hold on the host beside `peak_bytes` on its device. Infinite if that is unknown.
double HostRoom(const Device& device, double peak_bytes);

}  // namespace partita
