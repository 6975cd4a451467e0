#include "runtime/gather.h"

namespace partita {
namespace {

// The extent, begin and size of each span.
Shape Describe(const Shard& shard) {
  Shape numbers;
  for (const Span& span : shard.Spans())
    numbers.insert(numbers.end(), {span.extent, span.begin, span.size});
  return numbers;
}

// As a shard with a dimension for each factor, which lies alike in memory.
Shard Described(const Shape& numbers) {
  Shard shard;
  for (size_t i = 0; i < numbers.size(); i += 3)
    shard.dims.push_back({{numbers[i], numbers[i + 1], numbers[i + 2]}});
  return shard;
}

void SendNumbers(Communicator& group, const Shape& numbers) {
  const int64_t count = numbers.size();
  group.Send(&count, sizeof(count), 0)->Wait();
  group.Send(numbers.data(), count * sizeof(int64_t), 0)->Wait();
}

Shape ReceiveNumbers(Communicator& group, int member) {
  int64_t count = 0;
  group.Receive(&count, sizeof(count), member)->Wait();
  Shape numbers(count);
  group.Receive(numbers.data(), count * sizeof(int64_t), member)->Wait();
  return numbers;
}

}  // namespace

std::optional<Array> GatherOnFirst(Communicator& group, const TensorType& type,
                                   const std::vector<ShardValues>& mine) {
  if (group.rank() != 0) {
    SendNumbers(group, {std::ssize(mine)});
    for (const auto& [shard, values] : mine) {
      const Array sent = values.CastTo(type.dtype);
      SendNumbers(group, Describe(shard));
      group.Send(sent.data(), sent.bytes(), 0)->Wait();
    }
    return std::nullopt;
  }
  std::optional<Array> whole;
  const auto insert = [&](const Shard& shard, const Array& values) {
    if (!whole) whole.emplace(type.dtype, type.shape);
    InsertShard(values, shard, *whole);
  };
  for (const auto& [shard, values] : mine) insert(shard, values.CastTo(type.dtype));
  for (int member = 1; member < group.size(); ++member) {
    for (int64_t left = ReceiveNumbers(group, member)[0]; left > 0; --left) {
      const Shard shard = Described(ReceiveNumbers(group, member));
      const Array values(type.dtype, shard.LocalShape());
      group.Receive(values.data(), values.bytes(), member)->Wait();
      insert(shard, values);
    }
  }
  return whole;
}

}  // namespace partita
