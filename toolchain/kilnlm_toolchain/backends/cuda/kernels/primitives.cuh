// Single instructions under readable names. NVRTC has no headers, so the few types are made here too.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr bool ASYNC_COPIES = __CUDA_ARCH__ >= 800;
constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950409f;

extern __shared__ __align__(1024) u8 shared[];

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using either = typename Either<FIRST, A, B>::Type;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int power_of_two_above(int n) { return n <= 1 ? 1 : 2 * power_of_two_above((n + 1) / 2); }
constexpr int power_of_two_below(int n) { return n <= 1 ? 1 : 2 * power_of_two_below(n / 2); }

INLINE int thread() { return threadIdx.x; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }

// Tells the compiler that a whole warp has the same value, which it can then keep in a uniform register.
template <class T> INLINE T uniform(T value) { return __shfl_sync(ALL_LANES, value, 0); }

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

template <class T> INLINE T item(const u8* items, int index) { return ((const T*)items)[index]; }

// The compiler would load each word that is used by itself, and then four lanes would meet in each bank.
template <> INLINE uint4 item<uint4>(const u8* items, int index) {
  uint4 words = ((const uint4*)items)[index];
  asm("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  return words;
}

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// (bits & mask) | set, in one instruction.
INLINE u32 mask_or(u32 bits, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

INLINE float magnitude(const float (&x)[4]) {
  return fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3])));
}

// ---- Reductions over groups of LANES neighbouring lanes

template <int LANES> INLINE float lanes_sum(float x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// Several at once, so that their shuffles overlap.
template <int LANES, int COUNT> INLINE void lanes_sums(float (&x)[COUNT]) {
  UNROLL for (int step = LANES / 2; step; step /= 2)
    UNROLL for (int n = 0; n < COUNT; n++) x[n] += __shfl_xor_sync(ALL_LANES, x[n], step);
}

// Of the lanes up to this one.
INLINE int lanes_running_sum(int x) {
  UNROLL for (int step = 1; step < 32; step *= 2)
    if (int earlier = __shfl_up_sync(ALL_LANES, x, step); lane() >= step) x += earlier;
  return x;
}

template <int LANES> INLINE float lanes_max(float x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// The same over a warp, for which sm_80 needs one instruction.
INLINE u32 warp_highest(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL_LANES, x);
#else
  UNROLL for (int step = 16; step; step /= 2) x = max(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
#endif
}

// `x` is not negative, so its bits are in order.
INLINE float warp_magnitude(float x) { return __uint_as_float(warp_highest(__float_as_uint(x))); }

INLINE float warp_least_magnitude(float x) {
#if __CUDA_ARCH__ >= 800
  return __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(x)));
#else
  return -lanes_max<32>(-x);
#endif
}

// A barrier for a part of the block. __syncthreads has number 0.
INLINE void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// ---- Pairs of numbers. Half2 and Float2 offer the same arithmetic, so that one formula serves both.

struct Half2 {
  u32 bits;

  static INLINE Half2 of(u32 halves) { return {halves}; }
  static INLINE Half2 rounded(float low, float high) {
    u32 bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(bits) : "f"(low), "f"(high));
#endif
    return {bits};
  }
  INLINE Half2 both_low() const {
    Half2 r;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(r.bits) : "r"(bits));
    return r;
  }
  INLINE Half2 both_high() const {
    Half2 r;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(r.bits) : "r"(bits));
    return r;
  }
  INLINE Half2 operator-(Half2 b) const {
    asm("sub.rn.f16x2 %0, %1, %0;" : "+r"(b.bits) : "r"(bits));
    return b;
  }
  INLINE Half2 operator*(Half2 b) const {
    asm("mul.rn.f16x2 %0, %1, %0;" : "+r"(b.bits) : "r"(bits));
    return b;
  }
  INLINE Half2 times_plus(Half2 b, Half2 c) const {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c.bits) : "r"(bits), "r"(b.bits));
    return c;
  }
};

struct Float2 {
  float low, high;

  static INLINE Float2 rounded(float low, float high) { return {low, high}; }
  static INLINE Float2 of(u32 halves) {
    Float2 r;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(r.low), "=f"(r.high) : "r"(halves));
    return r;
  }
  INLINE Float2 both_low() const { return {low, low}; }
  INLINE Float2 both_high() const { return {high, high}; }
  INLINE Float2 operator*(Float2 b) const { return {low * b.low, high * b.high}; }
  INLINE Float2 times_plus(Float2 b, Float2 c) const {
    return {fmaf(low, b.low, c.low), fmaf(high, b.high, c.high)};
  }
};

// BF16 is the upper half of an f32, so widening it is exact and needs no BF16 arithmetic.
struct Brain2 {
  u32 bits;

  static INLINE Brain2 rounded(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return {bits};
  }
  INLINE Float2 widened() const { return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)}; }
};

template <class Pair> INLINE uint2 rounded_four(const float (&x)[4]) {
  return {Pair::rounded(x[0], x[1]).bits, Pair::rounded(x[2], x[3]).bits};
}

template <class Pair> INLINE uint4 rounded_eight(const float (&first)[4], const float (&second)[4]) {
  uint2 low = rounded_four<Pair>(first), high = rounded_four<Pair>(second);
  return {low.x, low.y, high.x, high.y};
}

// Leaves what rounding to BF16 loses.
INLINE void keep_rounding_error(float (&x)[4]) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    Float2 kept = Brain2::rounded(x[i], x[i + 1]).widened();
    x[i] -= kept.low, x[i + 1] -= kept.high;
  }
}

// Four signed bytes, as a type of a GEMM's operands.
struct Byte4;

// Within 2 ** 22 of this, floats are the whole numbers, and so count as their bits do.
constexpr float WHOLE = 0x1.8p23f;

// Powers of two that bring `largest` near the top of f16's range, and back.
struct HalfRange {
  float into, back;

  INLINE explicit HalfRange(float largest) {
    u32 exponent = max(__float_as_uint(largest) >> 23, 15u);
    into = __uint_as_float((268 - exponent) << 23);
    back = __uint_as_float((exponent - 14) << 23);
  }
};

// ---- Tensor cores (sm_75; BF16 from sm_80): sums[16 x 8] += a[16 x 16] * b[16 x 8], in the layout of mma.m16n8k16

#define DEFINE_MMA(Pair, type)                                                                        \
  INLINE void mma(float (&sums)[4], const Pair* a, u32 b0, u32 b1) {                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
        : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b0), "r"(b1));          \
  }
DEFINE_MMA(Brain2, "bf16")

// Half of that: a[16 x 8] * b[8 x 8].
INLINE void mma(float (&sums)[4], const Half2* a, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0].bits), "r"(a[1].bits), "r"(b));
}

#if __CUDA_ARCH__ >= 800
DEFINE_MMA(Half2, "f16")
#else
INLINE void mma(float (&sums)[4], const Half2* a, u32 b0, u32 b1) { mma(sums, a, b0), mma(sums, a + 2, b1); }
#endif

// Two in a row: 32 columns.
template <class Pair> INLINE void mma_twice(float (&sums)[4], const Pair* a, uint4 b) {
  mma(sums, a, b.x, b.y);
  mma(sums, a + 4, b.z, b.w);
}

// Signed bytes, four to a word: a[16 x 16] * b[16 x 8], and then a[16 x 32] * b[32 x 8].
#if __CUDA_ARCH__ >= 800
INLINE void mma(int (&sums)[4], const u32* a, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

INLINE void mma(int (&sums)[4], const u32* a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}
#else
INLINE void mma(int (&sums)[4], const u32* a, u32 b) {
  UNROLL for (int r = 0; r < 2; r++)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[2 * r]), "+r"(sums[2 * r + 1]) : "r"(a[r]), "r"(b));
}

INLINE void mma(int (&sums)[4], const u32* a, uint2 b) { mma(sums, a, b.x), mma(sums, a + 2, b.y); }
#endif

// ---- Memory

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Four 8 x 8 matrices of 16-bit numbers (sm_75); lanes 8i to 8i + 7 give the rows of the ith.
template <bool TRANSPOSED> INLINE uint4 load_matrices(const void* row) {
  uint4 r;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(shared_address(row)) : "memory");
  return r;
}

INLINE void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// A warp shares out the lines.
INLINE void prefetch_lines(const void* from, int bytes) {
  NO_UNROLL for (int at = lane() * 128; at < bytes; at += 32 * 128) prefetch_line((const u8*)from + at);
}

// Orders ordinary accesses with those of bulk copies (sm_90).
INLINE void fence_bulk_copies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async;" ::: "memory");
#endif
}

// Four floats from L2, where other blocks' writes are visible. Eight to a lane would take two loads, each of
// which fetches every sector and uses half.
INLINE void load_four(const float* from, float (&x)[4]) {
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "l"(from) : "memory");
}

// The same for weights, which never change and so may come from L1.
INLINE void load_four_weights(const float* from, float (&x)[4]) {
  asm volatile("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "l"(from));
}

// The same from any memory.
INLINE void read_four(const float* from, float (&x)[4]) {
  float4 four = *(const float4*)from;
  x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
}

INLINE void store_four(float* to, const float (&x)[4]) { *(float4*)to = {x[0], x[1], x[2], x[3]}; }

#if __CUDA_ARCH__ >= 800
// Starts a copy of 16 bytes to shared memory. Unless `real`, it reads nothing and writes zeros.
INLINE void start_copy(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// The same, but unless `wanted` it does nothing. It needs no branch.
INLINE void start_copy_if(bool wanted, void* to, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}"
               ::"r"(shared_address(to)), "l"(from), "r"((u32)wanted) : "memory");
}

INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_OPEN> INLINE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_OPEN) : "memory");
}
#else
// Before sm_80 a copy goes through registers, and the thread waits for it.
INLINE void start_copy(void* to, const void* from, bool real = true) {
  *(uint4*)to = real ? __ldcg((const uint4*)from) : uint4{};
}

INLINE void start_copy_if(bool wanted, void* to, const void* from) {
  if (wanted) start_copy(to, from);
}

INLINE void close_copy_group() {}
template <int STILL_OPEN> INLINE void await_copy_groups() {}
#endif
