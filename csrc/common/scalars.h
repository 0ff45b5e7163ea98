// Types that the host compiler and NVRTC, which sees no system headers, agree on.
#pragma once

namespace evo {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Storage only: all arithmetic is in float or on tensor cores.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

// The bits of 1.0 in a 16-bit type.
template <class T>
constexpr u16 kOne = is_same<T, f16> ? 0x3c00 : 0x3f80;

template <class T>
constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

template <bool First, class A, class B>
struct Choose {
  using type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using type = B;
};
template <bool First, class A, class B>
using Either = typename Choose<First, A, B>::type;

}  // namespace evo
