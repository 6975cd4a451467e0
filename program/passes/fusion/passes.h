#pragma once

// Each pass replaces steps by others that leave the same values in all buffers that are still read,
// but for rounding. None looks at the plan or the model, so each is right under any plan.

#include "program/passes/fusion/dataflow.h"

namespace partita::fusion {

// Where a rank holds all classes: the logits' gradient in the forward pass, with the loss's sums.
void FuseCrossEntropy(Dataflow& flow);

// The optimizer and the gradients' norm, for many parameters at once, with the casts around them.
void FuseUpdates(Dataflow& flow);

// Attention reads queries, keys and values where one product left them.
void PackAttention(Dataflow& flow);

// Biases, addends, activations and widening casts, into the products before them.
void FuseEpilogues(Dataflow& flow);
// An embedding's gradient goes straight into the sum that it is a part of.
void FuseEmbeddingGradients(Dataflow& flow);
// So do those of routed experts' weights, or into their casts to float32.
void FuseExpertsGradients(Dataflow& flow);

// A LayerNorm with the sum before it, and its gradient with the sum after it.
void FuseResidualNorms(Dataflow& flow);
void FuseNormGradients(Dataflow& flow);
// BatchNorm's mean and variance from one pass.
void FuseBatchMoments(Dataflow& flow);

// Elementwise steps and sums of columns, as formulas.
void FuseChains(Dataflow& flow);
// A new running statistic goes straight over the old one, if nothing reads that again.
void WriteStatesInPlace(Dataflow& flow);

}  // namespace partita::fusion
