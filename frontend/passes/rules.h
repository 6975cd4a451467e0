#pragma once

// The rewrite rules, by the file that defines them. optimize.cc puts them in order.

#include "frontend/passes/rewriter.h"

namespace partita::frontend {

// broadcasts.cc: work is done once, on what an Expand reads, and its result is expanded instead.
Replacement SinkExpands(Rewriter& rewriter, const Site& site);

// constants.cc. The first leaves a result much larger than its operands as a formula, where
// recognition can read it.
Replacement FoldSmallConstants(Rewriter& rewriter, const Site& site);
Replacement FoldLargeConstants(Rewriter& rewriter, const Site& site);
// A number for each token of a long row, such as a running sum, from which a mask may be made.
Replacement FoldLongVectors(Rewriter& rewriter, const Site& site);

// identities.cc: x * 1, x and true, and the like.
Replacement DropIdentities(Rewriter& rewriter, const Site& site);

// rearrangements.cc: a run of Reshapes and Transposes becomes its shortest equivalent.
Replacement ShortenRearrangements(Rewriter& rewriter, const Site& site);

// transposes.cc
Replacement FoldTransposesIntoMatMul(Rewriter& rewriter, const Site& site);
// Moves Transposes across other operators to where they cancel.
Replacement MoveTransposes(Rewriter& rewriter, const Site& site);

// slices.cc: a Gather of evenly spaced constants is a Slice, and a Slice of a Concat is a part.
Replacement SimplifySelections(Rewriter& rewriter, const Site& site);
// Slices that share out an axis between them become one Split.
Graph MergeSlices(Graph graph);

// causal_conv.cc: a Split of its channels moves ahead of it.
Replacement SplitBeforeCausalConv(Rewriter& rewriter, const Site& split);

// activations.cc: GELU and SiLU.
Replacement RecognizeActivations(Rewriter& rewriter, const Site& site);

// norms.cc: LayerNorm and RMSNorm.
Replacement RecognizeNorms(Rewriter& rewriter, const Site& site);
// A norm by the sum of the squares is a scaled RMSNorm. Only converted graphs take it, as stored
// plans of exports name the parts.
Replacement RecognizeUnitNorms(Rewriter& rewriter, const Site& site);

// rotary.cc
Replacement RecognizeRotary(Rewriter& rewriter, const Site& site);
// The same embedding where a model turns each half by itself, or pairs of neighbours. Only
// converted graphs take these two, as stored plans of exports name the parts.
Replacement RecognizeTurnedHalves(Rewriter& rewriter, const Site& site);
Replacement RecognizeTurnedPairs(Rewriter& rewriter, const Site& site);
// rotary_angles.cc: a Rotary whose tables are waves of the input kPositionsInput is a RotaryAt.
Replacement RecognizeRotaryAngles(Rewriter& rewriter, const Site& site);

// attention.cc: the two products and what lies between them become Attention with a bias.
Replacement RecognizeAttention(Rewriter& rewriter, const Site& site);

// attention_operands.cc: takes scales, repeated heads, causal masks and windows into Attention's
// settings.
Replacement SimplifyAttention(Rewriter& rewriter, const Site& site);
Replacement SimplifyAttentionButWindows(Rewriter& rewriter, const Site& site);
Replacement UnfuseAttention(Rewriter& rewriter, const Site& site);

}  // namespace partita::frontend
