#pragma once

// Marks a function that the reference, the CPU kernels and the CUDA kernels all share.
#ifdef __CUDACC__
#define PARTITA_HOST_DEVICE __host__ __device__ inline
#else
#define PARTITA_HOST_DEVICE inline
#endif
