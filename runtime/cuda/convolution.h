#pragma once

#include "runtime/cuda/dnn_convolution.h"
#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

// Conv, ConvGradInput or ConvGradWeight as cuDNN is given it.
ConvolutionShape ConvolutionOf(const Call& call);

// By cuDNN. The weight goes through the workspace to have its channels last. So does x, for padding
// that is uneven or wider than the kernel's reach.
Prepared PrepareConvolution(Device& device, const Call& call);

}  // namespace partita::cuda
