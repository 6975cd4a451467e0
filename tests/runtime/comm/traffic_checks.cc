#include "tests/runtime/comm/traffic_checks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <numeric>
#include <string>

#include "graph/array.h"

namespace partita {
namespace {

using Ints = std::vector<int64_t>;

Ints Tabulate(int64_t count, const std::function<int64_t(int64_t)>& value) {
  Ints values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = value(i);
  return values;
}

// Small enough that sums over the members are exact in every type.
int64_t SmallValue(int member, int64_t i) { return (i * (2 * member + 3) + member) % 23 - 11; }

// Differs for every sender, receiver and position.
Ints Message(int from, int to, int64_t count) {
  return Tabulate(count, [&](int64_t i) { return i * 10000 + from * 100 + to; });
}

// Uneven, with an empty part in the middle.
Ints UnevenCounts(int size, int64_t count) {
  return Tabulate(size, [&](int64_t m) { return m == 1 ? 0 : count + m * (count / 2 + 1); });
}

void CheckReductions(Communicator& group, const Ints& counts, DType dtype, Reduction reduction) {
  SCOPED_TRACE(std::string(NameOf(dtype)) + " " + std::to_string(static_cast<int>(reduction)));
  const int64_t total = std::reduce(counts.begin(), counts.end());
  const auto value = [&](int member, int64_t i) {
    return dtype == DType::kBool ? SmallValue(member, i) > 0 : SmallValue(member, i);
  };
  const Ints expected = Tabulate(total, [&](int64_t i) {
    int64_t result = value(0, i);
    for (int member = 1; member < group.size(); ++member) {
      const int64_t next = value(member, i);
      result = reduction == Reduction::kSum   ? result + next
               : reduction == Reduction::kMax ? std::max(result, next)
                                              : std::min(result, next);
    }
    return dtype == DType::kBool ? result != 0 : result;
  });
  const Array all = Array::FromInts(
      {total}, Tabulate(total, [&](int64_t i) { return value(group.rank(), i); }), dtype);

  const Array mine(dtype, {counts[group.rank()]});
  group.ReduceScatter(all.data(), mine.data(), counts, dtype, reduction)->Wait();
  const auto begin = expected.begin() + std::reduce(counts.begin(), counts.begin() + group.rank());
  EXPECT_EQ(mine.ToInts(), Ints(begin, begin + mine.size()));

  group.AllReduce(all.data(), total, dtype, reduction)->Wait();
  EXPECT_EQ(all.ToInts(), expected);
}

void CheckRounding(Communicator& group) {
  // Added one at a time in bfloat16, each 1 would be lost.
  const Array sum = Array::FromInts({1}, {group.rank() == 0 ? 256 : 1}, DType::kBFloat16);
  group.AllReduce(sum.data(), 1, DType::kBFloat16, Reduction::kSum)->Wait();
  EXPECT_EQ(sum.ToInts(), Array::FromInts({1}, {255 + group.size()}, DType::kBFloat16).ToInts());

  std::vector<float> values(10000);
  std::vector<float> in_order(values.size());
  for (int member = 0; member < group.size(); ++member) {
    for (size_t i = 0; i < values.size(); ++i) {
      const float value = std::sin(static_cast<float>(i + 7 * member));
      in_order[i] += value;
      if (member == group.rank()) values[i] = value;
    }
  }
  group.AllReduce(values.data(), values.size(), DType::kFloat32, Reduction::kSum)->Wait();
  EXPECT_EQ(values, in_order);

  std::vector<float> with_nan(group.size(), 1);
  with_nan[group.rank()] = NAN;
  group.AllReduce(with_nan.data(), group.size(), DType::kFloat32, Reduction::kMax)->Wait();
  for (const float value : with_nan) EXPECT_TRUE(std::isnan(value));
}

void CheckAllGather(Communicator& group, const Ints& counts) {
  Ints expected;
  for (int member = 0; member < group.size(); ++member) {
    std::ranges::copy(Message(member, 0, counts[member]), std::back_inserter(expected));
  }
  const Ints mine = Message(group.rank(), 0, counts[group.rank()]);
  Ints all(expected.size());
  group.AllGather(mine.data(), all.data(), counts, DType::kInt64)->Wait();
  EXPECT_EQ(all, expected);
}

void CheckAllToAll(Communicator& group, int64_t count) {
  const auto length = [&](int from, int to) { return (2 * from + to) % 3 * count; };
  Ints sent, expected, sent_counts, received_counts;
  for (int peer = 0; peer < group.size(); ++peer) {
    sent_counts.push_back(length(group.rank(), peer));
    received_counts.push_back(length(peer, group.rank()));
    std::ranges::copy(Message(group.rank(), peer, sent_counts[peer]), std::back_inserter(sent));
    std::ranges::copy(Message(peer, group.rank(), received_counts[peer]),
                      std::back_inserter(expected));
  }
  Ints received(expected.size());
  group.AllToAll(sent.data(), sent_counts, received.data(), received_counts, DType::kInt64)->Wait();
  EXPECT_EQ(received, expected);
}

// Two messages to the next member, waited for in the wrong order.
void CheckMessages(Communicator& group, int64_t count) {
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();
  const Ints first = Message(group.rank(), 1, count);
  const Ints second = Message(group.rank(), 2, count);
  Ints got_first(count), got_second(count);
  const int64_t bytes = count * sizeof(int64_t);
  std::vector<std::unique_ptr<Request>> requests;
  group.BeginLaunch();
  requests.push_back(group.Send(first.data(), bytes, next));
  requests.push_back(group.Send(second.data(), bytes, next));
  requests.push_back(group.Receive(got_first.data(), bytes, previous));
  requests.push_back(group.Receive(got_second.data(), bytes, previous));
  group.EndLaunch();
  for (int i = 3; i >= 0; --i) requests[i]->Wait();
  EXPECT_EQ(got_first, Message(previous, 1, count));
  EXPECT_EQ(got_second, Message(previous, 2, count));
}

// Ranks take the groups, and then the requests, in different orders.
void CheckOutstanding(World& world, const std::vector<Communicator*>& groups, int64_t count) {
  constexpr int kEach = 3;
  std::vector<Ints> data(groups.size() * kEach);
  std::vector<std::unique_ptr<Request>> requests;
  for (size_t turn = 0; turn < groups.size(); ++turn) {
    const size_t g = (turn + world.rank()) % groups.size();
    for (size_t i = g * kEach; i < (g + 1) * kEach; ++i) {
      data[i].assign(count, i + 1);
      requests.push_back(
          groups[g]->AllReduce(data[i].data(), count, DType::kInt64, Reduction::kSum));
    }
  }
  if (world.rank() % 2 == 1) std::ranges::reverse(requests);
  for (const auto& request : requests) request->Wait();
  for (size_t i = 0; i < data.size(); ++i) {
    EXPECT_EQ(data[i], Ints(count, (i + 1) * groups[i / kEach]->size()));
  }
}

}  // namespace

std::vector<std::vector<int>> GroupsToCheck(const World& world) {
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<int> pair = ranks;
  std::erase_if(pair, [&](int rank) { return rank / 2 != world.rank() / 2; });
  return {ranks, pair, {ranks.rbegin(), ranks.rend()}};
}

void CheckTraffic(Communicator& group, int64_t count) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64,
                            DType::kInt64, DType::kBool}) {
    for (const Reduction reduction : {Reduction::kSum, Reduction::kMax, Reduction::kMin}) {
      CheckReductions(group, UnevenCounts(group.size(), std::min<int64_t>(count, 700)), dtype,
                      reduction);
    }
  }
  for (const Ints& counts : {Ints(group.size(), count), UnevenCounts(group.size(), count)}) {
    CheckReductions(group, counts, DType::kFloat64, Reduction::kSum);
    CheckAllGather(group, counts);
  }
  CheckAllToAll(group, count);
  CheckMessages(group, count);
}

void CheckTraffic(World& world, int64_t count) {
  const std::vector<std::vector<int>> groups = GroupsToCheck(world);
  const auto everyone = world.Group(groups[0]);
  const auto pair = world.Group(groups[1]);
  const auto reversed = world.Group(groups[2]);
  EXPECT_EQ(reversed->rank(), world.size() - 1 - world.rank());
  for (Communicator* group : {pair.get(), reversed.get()}) {
    CheckTraffic(*group, count);
    CheckRounding(*group);
  }
  CheckOutstanding(world, {everyone.get(), pair.get(), reversed.get()}, count);

  const auto texts = world.Exchange(std::string(world.rank(), 'a' + world.rank()));
  ASSERT_EQ(texts.size(), world.size());
  for (int rank = 0; rank < world.size(); ++rank) {
    EXPECT_EQ(texts[rank], std::string(rank, 'a' + rank));
  }
}

}  // namespace partita
