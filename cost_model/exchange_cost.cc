#include "cost_model/exchange_cost.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "cost_model/kernel_cost.h"
#include "cost_model/resharding.h"

namespace partita {
namespace {

using enum ExpertsOperand;

// An estimate: a stream's drain, a small copy, and the launch of NCCL's kernel.
constexpr double kGpuReadingSeconds = 40e-6;

constexpr std::array kDispatched = {kTokens, kIds, kGates};
constexpr std::array kTokensAlone = {kTokens};

double BytesOf(const TensorType& type) {
  return 1.0 * NumElements(type.shape) * SizeOf(type.dtype);
}

// The experts' own kernels, in one round.
struct RoundWork {
  double forward_seconds = 0;
  double gradient_seconds = 0;
  double weight_seconds = 0;
  double kept_bytes = 0;
  double gradient_bytes = 0;  // Of the gradient's outputs.
};

RoundWork WorkOfRound(const OperatorKind& kind, Layout strategy, const Resharder& resharder,
                      const ReceivedRows& room) {
  RoundWork work;
  for (NodeId n = 0; n < std::ssize(kind.graph.nodes); ++n) {
    if (kind.IsTransparent(n)) continue;
    const std::string& op = kind.graph.nodes[n].op;
    const ExpertsPass pass = ExpertsPassOf(op);
    OpTypes types = OnReceivedRows(
        pass, LocalTypes(kind, n, kind.StrategyOf(n, strategy), resharder.site()), room);
    const Device& device = resharder.links().device;
    if (pass == ExpertsPass::kForward) {
      work.forward_seconds = KernelSeconds(device, op, types);
      work.kept_bytes = BytesOf(types.outputs[1]);
    } else if (pass == ExpertsPass::kGradient) {
      work.gradient_seconds = KernelSeconds(device, op, types);
      for (const TensorType& type : types.outputs) work.gradient_bytes += BytesOf(type);
    } else {
      const DType wide = AccumulatorOf(types.outputs[0].dtype);
      work.weight_seconds +=
          KernelSeconds(device, op, AddingTo(WholeCall(op, std::move(types)), wide));
    }
  }
  return work;
}

}  // namespace

int64_t PricedBytes(const ExchangeShare& share, std::span<const ExpertsOperand> operands) {
  int64_t row_bytes = 0;
  for (const ExpertsOperand operand : operands) row_bytes += share.RowBytes(operand);
  return std::llround(share.priced_tokens * row_bytes);
}

double CountReadingSeconds(const Device& device) { return device.IsGpu() ? kGpuReadingSeconds : 0; }

void PriceExchange(const OperatorKind& kind, Layout strategy, const Resharder& resharder,
                   double capacity, OperatorCost& cost) {
  const ExchangeShare share(kind, strategy, resharder.site(), capacity);
  const RoundWork work = WorkOfRound(kind, strategy, resharder, share.room);
  const Device& device = resharder.links().device;
  const Spread spread = resharder.links().spreads[share.axes];
  const auto kernel = [&](const Call& call) { return KernelSeconds(device, call.op, call); };
  const auto traffic = [&](std::span<const ExpertsOperand> operands) {
    return TrafficSeconds(resharder.cluster(), TrafficKind::kAllToAll, spread,
                          PricedBytes(share, operands));
  };
  const int rounds = share.priced_rounds;
  const double packing_tokens = kernel(share.PackCall(kTokens));
  const double packing =
      packing_tokens + kernel(share.PackCall(kIds)) + kernel(share.PackCall(kGates));
  const double experts = MemorySeconds(device, share.room.tokens * share.RowBytes(kIds), kFillOp) +
                         work.forward_seconds;
  const Call route = share.RouteCall();
  const double counting = TrafficSeconds(resharder.cluster(), TrafficKind::kAllGather, spread,
                                         share.members * BytesOf(route.outputs[2])) +
                          CountReadingSeconds(device);
  cost.forward_seconds =
      kernel(route) + counting + packing + rounds * experts + kernel(share.SumCall(kTokens));

  ExchangeCost& exchange = cost.exchange;
  const double dispatch = traffic(kDispatched), tokens_alone = traffic(kTokensAlone);
  exchange.forward_seconds = rounds * (dispatch + tokens_alone);
  exchange.redo_seconds = packing + dispatch + experts;
  double bytes = rounds * (PricedBytes(share, kDispatched) + PricedBytes(share, kTokensAlone));
  const double packed = 1.0 * share.packed_rows * share.RowBytes(kTokens);
  const double received = 1.0 * share.room.tokens * share.RowBytes(kTokens);
  exchange.buffer_bytes = 2 * packed + received;

  if (kind.graph.nodes.size() > 1) {
    std::vector<ExpertsOperand> returned;
    if (kind.input_gradients[experts_input::kTokens] != kNone) returned.push_back(kTokens);
    if (kind.input_gradients[experts_input::kGates] != kNone) returned.push_back(kGates);
    const double back = returned.empty() ? 0 : traffic(returned);
    cost.backward_seconds =
        rounds * (packing_tokens + work.gradient_seconds + work.weight_seconds) +
        (rounds - 1) * (packing + experts);
    for (const ExpertsOperand operand : returned)
      cost.backward_seconds += kernel(share.SumCall(operand));
    exchange.backward_seconds = rounds * (tokens_alone + back) + (rounds - 1) * dispatch;
    exchange.covered_seconds = std::min(back, work.weight_seconds);
    bytes += rounds * (PricedBytes(share, kTokensAlone) + PricedBytes(share, returned)) +
             (rounds - 1) * PricedBytes(share, kDispatched);
    exchange.saved_bytes = BytesOf(route.outputs[0]) + BytesOf(route.outputs[1]) + work.kept_bytes;
    for (const ExpertsOperand operand : kDispatched)
      exchange.saved_bytes += 1.0 * share.room.tokens * share.RowBytes(operand);
    exchange.buffer_bytes =
        std::max(exchange.buffer_bytes, packed + received + work.gradient_bytes);
  }
  exchange.sent_bytes = SentBytes(TrafficKind::kAllToAll, share.members, bytes);
}

}  // namespace partita
