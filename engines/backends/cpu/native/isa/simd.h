// Vectors of W lanes on the compiler's vector extensions, plus the few operations that need intrinsics.
//
// The build turns contraction off: every fused multiply-add is written out, so that two loops which
// state the same arithmetic give the same bits.
#pragma once

#include <type_traits>
#include <utility>

#include "../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(ISA_avx512) || defined(ISA_avx512vnni) || defined(ISA_avx512bw)
#define ISA_512
#endif

namespace paceline {
namespace {

// W lanes; a tile is kRows rows by two vectors, which must fit the registers.
#if defined(ISA_512)
constexpr int W = 16, kRows = 8, kFewRows = 4;
#elif defined(ISA_avx2)
constexpr int W = 8, kRows = 4, kFewRows = 4;
#elif defined(ISA_neon)
constexpr int W = 4, kRows = 8, kFewRows = 4;
#else
constexpr int W = 4, kRows = 4, kFewRows = 1;
#endif
constexpr int kPanel = 2 * W;

template <class T, int N>
using Vector __attribute__((vector_size(N * sizeof(T)))) = T;
using F = Vector<float, W>;
using I = Vector<int32_t, W>;
using U = Vector<uint32_t, W>;
using Shorts = Vector<int16_t, 2 * W>;
using Unsigned = Vector<uint16_t, 2 * W>;
using Lanes = std::make_integer_sequence<int, W>;

template <class V = F>
INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}
INLINE F splat(float value) { return value - F{}; }
INLINE U splat_word(const void* from) { return load<uint32_t>(from) + U{}; }
INLINE F to_float(I value) { return __builtin_convertvector(value, F); }
INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE F low_half(U pair) { return F(pair << 16); }
INLINE F high_half(U pair) { return F(pair & 0xffff0000); }

template <int... lane>
INLINE I count_up(std::integer_sequence<int, lane...>) {
  return I{lane...};
}
INLINE I lane_numbers() { return count_up(Lanes{}); }

template <int... index, class V>
INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, index...);
#else
  return __builtin_shuffle(a, b, I{index...});
#endif
}
template <int distance, int... lane>
INLINE F exchange(F value, std::integer_sequence<int, lane...>) {
  return shuffle<(lane ^ distance)...>(value, value);
}
template <int from, int... lane>
INLINE U zip(U a, U b, std::integer_sequence<int, lane...>) {
  return shuffle<(from + lane / 2 + lane % 2 * W)...>(a, b);
}

// Keeps a sum in its place in the code. GCC would reorder a run of additions until the terms no longer fit the
// registers.
template <class V>
INLINE V settled(V value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
  return value;
}

// In the integer products, each lane multiplies four weight bytes by four signed activation bytes.
#if defined(ISA_512)

INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
INLINE bool any_at_least(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE U widen16(const void* from) { return U(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE U widen8(const void* from) { return U(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
INLINE F load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_int8(void* to, I value) { store(to, _mm512_cvtepi32_epi8(__m512i(value))); }
INLINE Shorts pair_products(U weights, U x) { return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(x))); }
INLINE I pair_sums(Shorts products, Shorts gains) { return I(_mm512_madd_epi16(__m512i(products), __m512i(gains))); }
INLINE U pick_bytes(U from, U indices) { return U(_mm512_shuffle_epi8(__m512i(from), __m512i(indices))); }
#if defined(ISA_avx512bw)
// Unsigned bytes would saturate, so the weights are signed and give their signs to x.
INLINE I dot_bytes(I sum, U weights, U x) {
  __m512i w = __m512i(weights),
          turned = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(w), __m512i{}, __m512i(x));
  return settled(sum + pair_sums(pair_products(U(_mm512_abs_epi8(w)), U(turned)), Shorts{} + 1));
}
#else
// Assembly, because GCC copies the sums between registers around these intrinsics.
INLINE I dot_bytes(I sum, U weights, U x) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
#endif
#if defined(ISA_avx512)
INLINE F dot_pairs(F sum, U weights, U x) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
#endif

#elif defined(ISA_avx2)

INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
INLINE bool any_at_least(F a, F b) { return _mm256_movemask_ps(F(a >= b)); }
INLINE U widen16(const void* from) { return U(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE U widen8(const void* from) { return U(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }
INLINE F load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_int8(void* to, I value) {
  __m128i low = _mm256_castsi256_si128(__m256i(value)), high = _mm256_extracti128_si256(__m256i(value), 1);
  __m128i words = _mm_packs_epi32(low, high);
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}
INLINE Shorts pair_products(U weights, U x) { return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))); }
INLINE I pair_sums(Shorts products, Shorts gains) { return I(_mm256_madd_epi16(__m256i(products), __m256i(gains))); }
INLINE U pick_bytes(U from, U indices) { return U(_mm256_shuffle_epi8(__m256i(from), __m256i(indices))); }
// Unsigned bytes would saturate, so the weights are signed and give their signs to x.
INLINE I dot_bytes(I sum, U weights, U x) {
  __m256i w = __m256i(weights);
  return settled(sum +
                 pair_sums(pair_products(U(_mm256_abs_epi8(w)), U(_mm256_sign_epi8(__m256i(x), w))), Shorts{} + 1));
}

#else

INLINE F max(F a, F b) { return a > b ? a : b; }
INLINE U widen16(const void* from) { return __builtin_convertvector(load<Vector<uint16_t, W> >(from), U); }
INLINE U widen8(const void* from) { return __builtin_convertvector(load<Vector<uint8_t, W> >(from), U); }
INLINE void store_int8(void* to, I value) { store(to, __builtin_convertvector(value, Vector<int8_t, W>)); }
INLINE bool any_at_least(F a, F b) {
  auto halves = Vector<uint64_t, 2>(a >= b);
  return halves[0] | halves[1];
}

#if defined(__aarch64__)
INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
INLINE F load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
#else
INLINE F fma(F a, F b, F c) { return a * b + c; }
INLINE F load_f16(const void* from) {
  U bits = widen16(from);
  return F(U(F((bits & 0x7fff) << 13) * 0x1p112f) | (bits & 0x8000) << 16);
}
#endif

INLINE Shorts even_products(U weights, U x) { return Shorts(weights & 0x00ff00ff) * (Shorts(Unsigned(x) << 8) >> 8); }
INLINE Shorts odd_products(U weights, U x) { return Shorts(Unsigned(weights) >> 8) * (Shorts(x) >> 8); }
INLINE Shorts pair_products(U weights, U x) { return even_products(weights, x) + odd_products(weights, x); }
INLINE I pair_sums(Shorts products, Shorts gains) {
#if defined(__x86_64__)
  return I(_mm_madd_epi16(__m128i(products), __m128i(gains)));
#else
  return ((I(U(products) << 16) >> 16) + (I(products) >> 16)) * (I(gains) >> 16);  // a pair's gains are equal
#endif
}
INLINE I dot_bytes(I sum, U weights, U x) {
#if defined(ISA_neon)
  return settled(vdotq_s32(sum, int8x16_t(weights), int8x16_t(x)));
#else
  const Shorts ones = Shorts{} + 1;
  return settled(sum + pair_sums(even_products(weights, x), ones) + pair_sums(odd_products(weights, x), ones));
#endif
}

#endif

// For weights below 128. The sum may wrap around.
INLINE Shorts add_products(Shorts sum, U weights, U x) {
  return Shorts(settled(Unsigned(sum) + Unsigned(pair_products(weights, x))));
}

// Each lane of two vectors adds the products of its two 16-bit integers with those of x.
INLINE void add_pairs(I (&sums)[2], const U (&pairs)[2], const byte* x) {
#if defined(__aarch64__)
  const int16x8_t first = vuzp1q_s16(int16x8_t(pairs[0]), int16x8_t(pairs[1]));
  const int16x8_t second = vuzp2q_s16(int16x8_t(pairs[0]), int16x8_t(pairs[1]));
  const int16x4_t both = vcreate_s16(load<uint32_t>(x));
  sums[0] = vmlal_lane_s16(vmlal_lane_s16(sums[0], vget_low_s16(first), both, 0), vget_low_s16(second), both, 1);
  sums[1] = vmlal_high_lane_s16(vmlal_high_lane_s16(sums[1], first, both, 0), second, both, 1);
#else
  UNROLL for (int v = 0; v < 2; v++) {
#if defined(ISA_avx512) || defined(ISA_avx512vnni)
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums[v]) : "v"(pairs[v]), "v"(splat_word(x)));
#elif defined(__x86_64__)
    sums[v] = settled(sums[v] + pair_sums(Shorts(pairs[v]), Shorts(splat_word(x))));
#else
    sums[v] += (I(pairs[v] << 16) >> 16) * load<int16_t>(x) + (I(pairs[v]) >> 16) * load<int16_t>(x + 2);
#endif
  }
#endif
}

// The low halves of two vectors' words, in order.
INLINE void store_halves(byte* to, U first, U second) {
#if defined(ISA_512)
  const __m512i even = __m512i(U(lane_numbers() * 0x40004 + 0x20000));
  store(to, _mm512_permutex2var_epi16(__m512i(first), even, __m512i(second)));
#elif defined(ISA_avx2)
  store(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(first & 0xffff), __m256i(second & 0xffff)), 0xd8));
#else
  store(to, __builtin_convertvector(first, Vector<uint16_t, W>));
  store(to + 2 * W, __builtin_convertvector(second, Vector<uint16_t, W>));
#endif
}

// One byte of each word, as both of its halves.
template <bool is_signed>
INLINE Shorts in_both_halves(U words, int index) {
#if defined(ISA_512) || defined(ISA_avx2)
  const U indices = U((lane_numbers() % 4 * 4 + index) * 0x00010001);  // one of 128 or more gives zero
  return is_signed ? Shorts(pick_bytes(words, indices << 8 | 0x00800080)) >> 8
                   : Shorts(pick_bytes(words, indices | 0x80008000));
#else
  U top = words << (24 - 8 * index) & 0xff000000;
  return is_signed ? Shorts(top | top >> 16) >> 8 : Shorts(top >> 8 | top >> 24);
#endif
}

#if defined(ISA_avx512) || defined(ISA_avx512vnni) || defined(ISA_neon)
constexpr bool kDotProducts = true;  // `dot_bytes` is one instruction
#else
constexpr bool kDotProducts = false;
#endif

#if defined(ISA_neon) || defined(ISA_avx2) || defined(ISA_avx512bw)
constexpr bool kSignedWeights = true;  // `dot_bytes` takes the weights less 128
#else
constexpr bool kSignedWeights = false;
#endif

// Each byte, a number below 16, becomes that entry of the table.
INLINE U look_up(const byte* table, U codes) {
#if defined(ISA_512)
  return U(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
#elif defined(ISA_avx2)
  return U(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(codes)));
#elif defined(__aarch64__)
  return U(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(codes)));
#else
  auto bytes = Vector<byte, 16>(codes);
  for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
  return U(bytes);
#endif
}

INLINE U round_to_bf16(F value) { return (U(value) + 0x7fff + (U(value) >> 16 & 1)) >> 16; }

#if defined(ISA_avx512)
constexpr Format kPaired = Format::bf16;
INLINE void store_bf16(byte* to, F first, F second) { store(to, _mm512_cvtne2ps_pbh(second, first)); }
#else
constexpr Format kPaired = Format::f32;
INLINE void store_bf16(byte* to, F first, F second) { store_halves(to, round_to_bf16(first), round_to_bf16(second)); }
#endif

INLINE U bf16_pairs(F low, F high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

template <int distance = W / 2>
INLINE float sum_lanes(F value) {
  if constexpr (distance == 0) return value[0];
  else return sum_lanes<distance / 2>(value + exchange<distance>(value, Lanes{}));
}
template <int distance = W / 2>
INLINE float max_lanes(F value) {
  if constexpr (distance == 0) return value[0];
  else return max_lanes<distance / 2>(max(value, exchange<distance>(value, Lanes{})));
}

// The first `count` floats, or a whole vector if there are more.
INLINE F load_some(const float* from, int count, float rest = 0) {
  if (count >= W) return load(from);
  F value = splat(rest);
  if (count > 0) __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}
INLINE void store_some(float* to, int count, F value) {
  if (count >= W) store(to, value);
  else if (count > 0) __builtin_memcpy(to, &value, count * sizeof(float));
}

constexpr float kRounder = 12582912.0f;  // adding it leaves the nearest integer in the low bits
constexpr float kLog2e = 1.44269504f;

// For x <= 0. It is exactly 1 at 0 and exactly 0 from -127 down. Relative error 3e-7, or 1e-4 if rough.
template <bool rough = false>
INLINE F exp2(F x) {
  x = max(x, splat(-127));
  F shifted = x + kRounder, r = x - (shifted - kRounder), p;
  if constexpr (rough) {
    p = fma(fma(splat(0.05500893f), r, splat(0.24221096f)), r, splat(0.69328293f));
  } else {
    p = fma(fma(splat(1.32647272e-3f), r, splat(9.67151265e-3f)), r, splat(5.55073374e-2f));
    p = fma(fma(p, r, splat(0.240222421f)), r, splat(0.693146978f));
  }
  return fma(p, r, splat(1)) * F((U(shifted) + 127) << 23);
}
INLINE F magnitude(F x) { return F(U(x) & 0x7fffffff); }
INLINE F sigmoid(F x) {
  F small = exp2(magnitude(x) * -kLog2e);
  return (x < 0 ? small : splat(1)) / (small + 1);
}

}  // namespace
}  // namespace paceline
