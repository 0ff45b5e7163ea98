// The host registers fill<double>, which is also what Ampere's slice holds. Older GPUs' slices hold
// fill<float>, which nothing can launch.
template <typename Value>
__global__ void fill(void* out) {
  static_cast<Value*>(out)[threadIdx.x] = 1;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
using Widest = float;
#else
using Widest = double;
#endif

void launch(void* out) { fill<Widest><<<1, 32>>>(out); }
