// The -gencode fault: each device pass makes its own instance of the kernel, and the host launches
// one. That is GPU_ARCH's, as in DeepSpeed 0.18.5, or else the newest in the list.
template <int Arch>
__global__ void attention(int* out) {
  *out = Arch;
}

constexpr int kListed[] = {__CUDA_ARCH_LIST__};
#if defined(GPU_ARCH)
constexpr int kArch = GPU_ARCH;
#elif defined(__CUDA_ARCH__)
constexpr int kArch = __CUDA_ARCH__ / 10;
#else
constexpr int kArch = kListed[sizeof(kListed) / sizeof(int) - 1] / 10;
#endif

extern "C" void launch(int* out) { attention<kArch><<<1, 1>>>(out); }
extern "C" int built_for() { return kArch; }
