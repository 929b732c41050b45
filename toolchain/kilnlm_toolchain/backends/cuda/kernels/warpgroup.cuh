// Hopper's wgmma (sm_90a): four warps multiply 64 rows of weights by 32, 64 or 128 rows of input, while they go on.
//
// A warp's weights and sums are in its registers, as for mma.m16n8k16. The inputs are one span in shared
// memory, as prepare.cuh lays it out. Until a product is awaited, its registers must be left alone.
#pragma once
#include "state.cuh"

// The fetching warps give the workers most of their registers, which a block has for three warpgroups.
INLINE void claim_registers() {
  if constexpr (WARPGROUPS) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
}

INLINE void yield_registers() {
  if constexpr (WARPGROUPS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
}

#define SUMS_4(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 4)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32                                                                     \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "l"(inputs)
#define DEFINE_WGMMA(Pair, type)                                                                  \
  INLINE void wgmma(float (&sums)[4][4], const Pair* a, u64 inputs) {                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                      \
                 " {" FIRST_16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"                        \
                 : SUMS_16(0) : OPERANDS);                                                        \
  }                                                                                               \
  INLINE void wgmma(float (&sums)[8][4], const Pair* a, u64 inputs) {                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                      \
                 " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"                        \
                 : SUMS_32(0) : OPERANDS);                                                        \
  }                                                                                               \
  INLINE void wgmma(float (&sums)[16][4], const Pair* a, u64 inputs) {                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                     \
                 " {" FIRST_32 ", " SECOND_32 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"         \
                 : SUMS_32(0), SUMS_32(8) : OPERANDS);                                            \
  }
DEFINE_WGMMA(Half2, "f16")
DEFINE_WGMMA(Brain2, "bf16")

// Keeps the compiler from moving the registers' other uses past this point.
template <int COUNT> INLINE void pin(float (&sums)[COUNT][4]) {
  UNROLL for (int n = 0; n < COUNT; n++) asm volatile("" : SUMS_4(n)::"memory");
}

// `inputs` is an address in shared memory.
template <class Pair, int COUNT>
INLINE void start_product(float (&sums)[COUNT][4], Pair (&w)[PAIRS], u32 inputs) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = 1024ull / 16 << 32, UNUSED_STRIDE = 1 << 16;
  u64 descriptor = SWIZZLE_128 | EIGHT_ROWS_APART | UNUSED_STRIDE | (inputs & 0x3ffff) / 16;
  UNROLL for (int p = 0; p < PAIRS; p++) asm volatile("" : "+r"(w[p].bits)::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int i = 0; i < 4; i++) wgmma(sums, w + 4 * i, descriptor + 2 * i);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_RUNNING> INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}
