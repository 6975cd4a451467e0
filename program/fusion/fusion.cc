#include "program/fusion/fusion.h"

#include "program/fusion/passes.h"

namespace partita {

void Fuse(Program& program, std::span<const BufferId> exposed) {
  using namespace fusion;
  Dataflow flow(program, exposed);
  FuseCrossEntropy(flow);
  PadLogits(flow);
  // Where two passes could take a step, the one that saves more comes first.
  FuseUpdates(flow);
  PackAttention(flow);
  FuseEpilogues(flow);
  FuseEmbeddingGradients(flow);
  FuseNormGradients(flow);
  FuseBatchMoments(flow);
  FuseResidualNorms(flow);
  FuseChains(flow);
  WriteStatesInPlace(flow);
  flow.Commit();
}

}  // namespace partita
