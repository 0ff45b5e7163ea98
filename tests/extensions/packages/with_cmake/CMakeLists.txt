cmake_minimum_required(VERSION 3.18)
project(with_cmake LANGUAGES CUDA)
add_library(scale SHARED scale.cu)
# A target's own list beats CUDAARCHS.
set_target_properties(scale PROPERTIES CUDA_ARCHITECTURES "86;89-virtual" CUDA_RUNTIME_LIBRARY None)
