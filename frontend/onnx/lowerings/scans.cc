// partita's own operators for recurrent layers. Their inputs are those of ops_info/ops/scans.h.

#include "ops_info/ops/scans.h"

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

Values LowerLinearAttention(NodeContext& node) {
  return {LinearAttention(node.In(0), node.In(1), node.In(2),
                          {.log_decays = node.In(3),
                           .rates = node.In(4),
                           .delta = node.Int("delta", 0) != 0,
                           .document_starts = node.state().document_starts})};
}

Values LowerSelectiveScan(NodeContext& node) {
  return {SelectiveScan(node.In(0), node.In(1), node.In(2), node.In(3), node.In(4),
                        node.state().document_starts)};
}

Values LowerCausalConv(NodeContext& node) {
  return {
      CausalConv(node.In(0), node.In(1), node.Int("dilation", 1), node.state().document_starts)};
}

}  // namespace

void AddScanLowerings(LoweringTable& table) {
  table["partita.CausalConv"] = {LowerCausalConv};
  table["partita.LinearAttention"] = {LowerLinearAttention};
  table["partita.SelectiveScan"] = {LowerSelectiveScan};
}

}  // namespace partita::frontend
