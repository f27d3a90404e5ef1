#include "variant.h"

#include "mirror.cuh"

__device__ void run(Parameters const& parameters) {
  __shared__ Element staged[kLength];
  auto* data = reinterpret_cast<Element*>(parameters.data);
  staged[threadIdx.x] = data[threadIdx.x * parameters.stride];
  __syncthreads();
  Element result = staged[mirror(threadIdx.x)];
  if constexpr (kOnStack) {
    Element copy[kLength];
    for (int i = 0; i < kLength; ++i) copy[i] = staged[i] + i;
    result = copy[parameters.first];
  }
  data[threadIdx.x * parameters.stride] = result * parameters.scale;
}
