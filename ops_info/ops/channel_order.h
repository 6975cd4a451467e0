#pragma once

// Convolution, pooling and BatchNorm take images as [batch, spatial..., channels], which both back
// ends prefer. Users, messages and the builder's functions have [batch, channels, spatial...], and
// so do weights.

#include <algorithm>
#include <vector>

#include "ops_info/ops/functions.h"

namespace partita {

// These move the entry for the channels, in a list with one for each dimension.
template <typename T>
std::vector<T> ChannelsLast(std::vector<T> dims) {
  if (dims.size() > 2) std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  return dims;
}
template <typename T>
std::vector<T> ChannelsFirst(std::vector<T> dims) {
  if (dims.size() > 2) std::rotate(dims.begin() + 1, dims.end() - 1, dims.end());
  return dims;
}
inline TensorType ChannelsFirst(const TensorType& x) { return {x.dtype, ChannelsFirst(x.shape)}; }

inline Shape AllAxesOf(Value x) { return Ascending(x.rank()); }

// These add a Transpose, which ops_info/step/channels_last.h cancels against its neighbours.
inline Value ChannelsLast(Value x) { return Transpose(x, ChannelsLast(AllAxesOf(x))); }
inline Value ChannelsFirst(Value x) { return Transpose(x, ChannelsFirst(AllAxesOf(x))); }

}  // namespace partita
