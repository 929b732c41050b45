// Weights on their way from memory. One warp runs through the table ahead of the others, across every
// barrier, and copies pieces of matrices into a ring in shared memory. The workers take them in order.
//
// Shared memory: filled[RING_SLOTS] and emptied[RING_SLOTS] mbarriers | the ops' work area | the ring.
// A piece never wraps, and both sides derive its place from the sizes alone. So they wait only for
// each other, never for another block. Before sm_80 there is no ring, and the workers read memory.
#pragma once
#include "state.cuh"

constexpr bool HAS_RING = __CUDA_ARCH__ >= 800;
constexpr int RING_SLOTS = 16, WORK_AREA_AT = 2 * RING_SLOTS * 8;

INLINE u8* work_area() { return shared + WORK_AREA_AT; }

struct Ring {
  u32 start;  // in shared memory
  u32 piece = 0, head = 0;
  // Only for the fetching warp:
  u32 oldest = 0;     // the first piece that may still be in use
  u32 travelled = 0;  // bytes that `head` has passed, over all laps
  u32 begun = 0;      // in lane i: `travelled` at the start of slot i's piece

  INLINE explicit Ring(int work_bytes) : start(WORK_AREA_AT + round_up(work_bytes, 128)) {
#if __CUDA_ARCH__ >= 800
    if (threadIdx.x < RING_SLOTS) {
      initialise(filled(threadIdx.x), __CUDA_ARCH__ >= 900 ? 1 : 32);
      initialise(emptied(threadIdx.x), WARPS);
    }
#endif
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async;" ::: "memory");
#endif
  }

  // ---- Workers

  INLINE const u8* take(u32 bytes) {
    const u8* at = place(bytes);
    await(filled(piece), piece);
    return at;
  }

  INLINE void give_back() {
    __syncwarp();
    if (lane() == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(emptied(piece)) : "memory");
    piece++;
  }

  // ---- The fetching warp

  // Fetches `runs` runs of `bytes`, which are `stride` apart in memory, with room for `room` runs.
  // At most `in_flight` pieces are under way, as a longer queue would delay the workers' own loads.
  INLINE void fetch(const u8* from, u64 stride, u32 bytes, int runs, int room, u32 in_flight) {
    if (head + room * bytes > capacity()) travelled += capacity() - head;
    u8* to = place(room * bytes);
    u32 end = travelled + room * bytes;
    while (oldest < piece && (piece - oldest == RING_SLOTS ||
                              end - __shfl_sync(ALL_LANES, begun, oldest % RING_SLOTS) > capacity())) {
      await(emptied(oldest), oldest);
      oldest++;
    }
    if (piece - oldest >= in_flight) await(filled(piece - in_flight), piece - in_flight);
    if (lane() == piece % RING_SLOTS) begun = travelled;
    travelled = end;
    __syncwarp();
    copy(to, from, stride, bytes, runs, filled(piece));
    piece++;
  }

 private:
  INLINE u32 capacity() const { return SHARED_BYTES - start; }
  static INLINE u32 filled(u32 piece) { return shared_address(shared) + piece % RING_SLOTS * 8; }
  static INLINE u32 emptied(u32 piece) { return filled(piece) + RING_SLOTS * 8; }

  INLINE u8* place(u32 bytes) {
    if (head + bytes > capacity()) head = 0;
    head += bytes;
    return shared + start + head - bytes;
  }

  static INLINE void initialise(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

#if __CUDA_ARCH__ >= 900
#define MBARRIER_WAIT "mbarrier.try_wait"
  static INLINE void copy(u8* to, const u8* from, u64 stride, u32 bytes, int runs, u32 barrier) {
    if (lane() > 0) return;
    u64 read_once;  // leaves the activations and the KV cache in L2
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(read_once));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(runs * bytes) : "memory");
    NO_UNROLL for (int run = 0; run < runs; run++)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to + run * bytes)),
                   "l"(from + run * stride), "r"(bytes), "r"(barrier), "l"(read_once) : "memory");
  }
#else
#define MBARRIER_WAIT "mbarrier.test_wait"
  static INLINE void copy(u8* to, const u8* from, u64 stride, u32 bytes, int runs, u32 barrier) {
    NO_UNROLL for (int run = 0; run < runs; run++) {
      _Pragma("unroll 4") for (u32 i = lane() * 16; i < bytes; i += 512)
        start_copy(to + run * bytes + i, from + run * stride + i);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }
#endif

  static INLINE void await(u32 barrier, u32 piece) {
    for (u32 done = 0; !done;)
      asm volatile("{.reg .pred p; " MBARRIER_WAIT ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done) : "r"(barrier), "r"(piece / RING_SLOTS % 2) : "memory");
  }
};
