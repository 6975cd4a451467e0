#include "program/passes/fusion/fusion.h"

#include "program/passes/fusion/passes.h"

namespace partita {

void Fuse(Program& program, std::span<const BufferId> exposed) {
  fusion::Dataflow flow(program, exposed);
  fusion::FuseCrossEntropy(flow);
  // Where two passes could take a step, the one that saves more comes first.
  fusion::FuseUpdates(flow);
  fusion::PackAttention(flow);
  fusion::FuseEpilogues(flow);
  fusion::FuseEmbeddingGradients(flow);
  fusion::FuseExpertsGradients(flow);
  fusion::FuseNormGradients(flow);
  fusion::FuseBatchMoments(flow);
  fusion::FuseResidualNorms(flow);
  fusion::FuseChains(flow);
  fusion::WriteStatesInPlace(flow);
  flow.Commit();
}

}  // namespace partita
