#include <cute/tensor.hpp>

#include "variant.h"

__device__ void run(Parameters const& parameters) {
  auto data = cute::make_tensor(cute::make_gmem_ptr(reinterpret_cast<Element*>(parameters.data)),
                                cute::Shape<cute::Int<kLength>, cute::_4>{});
  cute::fill(data(threadIdx.x, cute::_), parameters.scale);
}
