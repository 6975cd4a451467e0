#pragma once

// The operators that code outside ops_info/ calls, or matches in a pattern that is about that very
// operator. An elementwise one goes by its ScalarOp. What several operators share is a trait of
// OpInfo, and not a list of these.
namespace partita::ops {

inline constexpr const char* kAddInto = "AddInto";
inline constexpr const char* kAddLayerNorm = "AddLayerNorm";
inline constexpr const char* kAddLayerNormGrad = "AddLayerNormGrad";
inline constexpr const char* kAddSquares = "AddSquares";
inline constexpr const char* kAttention = "Attention";
inline constexpr const char* kAttentionGrad = "AttentionGrad";
inline constexpr const char* kAttentionPacked = "AttentionPacked";
inline constexpr const char* kAttentionPackedGrad = "AttentionPackedGrad";
inline constexpr const char* kBatchMoments = "BatchMoments";
inline constexpr const char* kBatchNorm = "BatchNorm";
inline constexpr const char* kCast = "Cast";
inline constexpr const char* kConcat = "Concat";
inline constexpr const char* kConv = "Conv";
inline constexpr const char* kConvGradWeight = "ConvGradWeight";
inline constexpr const char* kCrossEntropyGrad = "CrossEntropyGrad";
inline constexpr const char* kCrossEntropySums = "CrossEntropySums";
inline constexpr const char* kDequantize = "Dequantize";
inline constexpr const char* kExperts = "Experts";
inline constexpr const char* kExpertsGrad = "ExpertsGrad";
inline constexpr const char* kExpertsWeightGrad = "ExpertsWeightGrad";
inline constexpr const char* kFp8MatMul = "Fp8MatMul";
inline constexpr const char* kFused = "Fused";
inline constexpr const char* kFusedCrossEntropy = "FusedCrossEntropy";
inline constexpr const char* kFusedMatMul = "FusedMatMul";
inline constexpr const char* kFusedQuantize = "FusedQuantize";
inline constexpr const char* kFusedSquares = "FusedSquares";
inline constexpr const char* kFusedUpdate = "FusedUpdate";
inline constexpr const char* kGather = "Gather";
inline constexpr const char* kGatherElements = "GatherElements";
inline constexpr const char* kGatherGrad = "GatherGrad";
inline constexpr const char* kGatherGradInto = "GatherGradInto";
inline constexpr const char* kGatherSum = "GatherSum";
inline constexpr const char* kIdentity = "Identity";
inline constexpr const char* kLabelledRows = "LabelledRows";
inline constexpr const char* kLayerNorm = "LayerNorm";
inline constexpr const char* kLayerNormGrad = "LayerNormGrad";
inline constexpr const char* kMatMul = "MatMul";
inline constexpr const char* kQuantize = "Quantize";
inline constexpr const char* kReduceMax = "ReduceMax";
inline constexpr const char* kReduceSum = "ReduceSum";
inline constexpr const char* kRouteTokens = "RouteTokens";
inline constexpr const char* kSlice = "Slice";
inline constexpr const char* kSquaredDeviation = "SquaredDeviation";
inline constexpr const char* kTopIndices = "TopIndices";
inline constexpr const char* kTranspose = "Transpose";
inline constexpr const char* kWhere = "Where";

}  // namespace partita::ops
