__device__ inline int mirror(int index) { return kLength - 1 - index; }
