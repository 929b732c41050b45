// Operands on their way from memory. One warp runs through the table ahead of the others, across every
// barrier, and copies pieces of matrices into a ring in shared memory. The workers take them in order.
// A second warp and ring bring a GEMM's inputs; that ring lies in the work area.
//
// Shared memory: each ring's filled[RING_SLOTS] and emptied[RING_SLOTS] mbarriers | the work area | the ring.
// A piece never wraps, and both sides derive its place from the sizes alone. So they wait only for
// each other, never for another block.
//
// With no fetchers, or before sm_80, nothing is copied and the workers read memory. A fetcher then only brings the
// pieces to L2, a little ahead. The first word of shared memory tells it how many have been given back.
#pragma once
#include "state.cuh"

constexpr bool HAS_RING = ASYNC_COPIES;
constexpr int BYTES_AHEAD = 48 << 10;  // in L2, of which Turing has 80 KiB or more for each multiprocessor
constexpr int RING_SLOTS = 16, WORK_AREA_AT = 1024;  // wgmma's operands need that alignment

INLINE u8* work_area() { return shared + WORK_AREA_AT; }

struct Ring {
  u32 number, start, capacity;
  int fetchers;  // warps, from the first after the workers, that share each piece
  u32 piece = 0, head = 0;
  // Only for the fetching warp:
  u32 oldest = 0;     // the first piece that may still be in use
  u32 travelled = 0;  // bytes that `head` has passed, over all laps
  u32 begun = 0;      // in lane i: `travelled` at the start of slot i's piece

  INLINE Ring(u32 number, u32 start, u32 end, int fetchers = 1)
      : number(number), start(start), capacity(end - start), fetchers(fetchers) {}

  // The block must synchronise after this.
  INLINE void open() const {
#if __CUDA_ARCH__ >= 800
    if (fetchers && threadIdx.x < RING_SLOTS) {  // a barrier must expect somebody
      initialise(filled(threadIdx.x), fetchers * (__CUDA_ARCH__ >= 900 ? 1 : 32));
      initialise(emptied(threadIdx.x), WARPS);
      fence_bulk_copies();
    }
#else
    if (threadIdx.x == 0) given_back() = 0;
#endif
  }

  INLINE bool copies() const { return HAS_RING && fetchers; }

  // ---- Workers

  INLINE const u8* take(u32 bytes) {
    const u8* at = place(bytes);
    await(filled(piece), piece);
    piece++;
    return at;
  }

  // The workers are done with a piece, whether they took it or read memory.
  INLINE void give_back() {
    if (copies()) {
      __syncwarp();
      if (lane() == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(emptied(piece - 1)) : "memory");
    } else if (piece++; fetchers && threadIdx.x == 0) {
      given_back() = piece;
    }
  }

  // ---- The fetching warp

  // Fetches `runs` runs of `bytes`, which are `stride` apart in memory, with room for `room` runs, up to MOST.
  // At most `in_flight` pieces are under way, as a longer queue would delay the workers' own loads.
  // What is read only ONCE leaves the activations and the KV cache in L2.
  template <int MOST, bool ONCE = true>
  INLINE void fetch(const u8* from, u64 stride, u32 bytes, int runs, int room, u32 in_flight) {
    if constexpr (!HAS_RING) return prefetch(from, stride, bytes, runs);
    if (head + room * bytes > capacity) travelled += capacity - head;
    u8* to = place(room * bytes);
    u32 end = travelled + room * bytes;
    NO_UNROLL while (oldest < piece && (piece - oldest == RING_SLOTS ||
                              end - __shfl_sync(ALL_LANES, begun, oldest % RING_SLOTS) > capacity)) {
      await(emptied(oldest), oldest);
      oldest++;
    }
    if (piece - oldest >= in_flight) await(filled(piece - in_flight), piece - in_flight);
    if (lane() == piece % RING_SLOTS) begun = travelled;
    travelled = end;
    __syncwarp();
    copy<MOST, ONCE>(to, from, stride, bytes, runs, filled(piece));
    piece++;
  }

 private:
  static INLINE volatile u32& given_back() { return *(volatile u32*)shared; }

  INLINE void prefetch(const u8* from, u64 stride, int bytes, int runs) {
    NO_UNROLL while ((int)(piece - given_back()) * runs * bytes > BYTES_AHEAD) __nanosleep(100);
    NO_UNROLL for (int run = 0; run < runs; run++) prefetch_lines(from + run * stride, bytes);
    piece++;
    __syncwarp();
  }

  INLINE u32 filled(u32 piece) const {
    return shared_address(shared) + (2 * number * RING_SLOTS + piece % RING_SLOTS) * 8;
  }
  INLINE u32 emptied(u32 piece) const { return filled(piece) + RING_SLOTS * 8; }

  INLINE u8* place(u32 bytes) {
    if (head + bytes > capacity) head = 0;
    head += bytes;
    return shared + start + head - bytes;
  }

  static INLINE void initialise(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

  template <bool ONCE> static INLINE u64 eviction() {
    u64 policy;
    if (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
  }

// sm_120 copies into a cluster through a system call, for which the driver sets memory aside. sm_90's PTX has no other way.
#if __CUDA_ARCH__ >= 1000
#define BULK_COPY "cp.async.bulk.shared::cta"
#else
#define BULK_COPY "cp.async.bulk.shared::cluster"
#endif

#if __CUDA_ARCH__ >= 900
#define MBARRIER_WAIT "mbarrier.try_wait"
  // A copy takes uniform registers. In a loop, or in a lane that was not elected, each would take 100 ns to start.
  template <int MOST, bool ONCE>
  INLINE void copy(u8* first_to, const u8* first_from, u64 stride, u32 bytes, int runs, u32 barrier) const {
    u32 to = uniform(shared_address(first_to)), elected;
    u64 from = uniform((u64)first_from), policy = eviction<ONCE>();
    int first = fetchers == 1 ? 0 : uniform(warp() - WARPS);
    barrier = uniform(barrier), bytes = uniform(bytes), runs = uniform(runs);
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
    if (!elected) return;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(barrier), "r"(ceil_div(runs - first, fetchers) * bytes) : "memory");
    UNROLL for (int n = 0; n < MOST; n++) {
      if (int run = first + n * fetchers; n * fetchers < MOST && run < runs)
        asm volatile(BULK_COPY ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;"
                     ::"r"(to + run * bytes), "l"(from + run * stride), "r"(bytes), "r"(barrier),
                         "l"(policy) : "memory");
    }
  }
#else
#define MBARRIER_WAIT "mbarrier.test_wait"
  template <int MOST, bool ONCE>
  INLINE void copy(u8* to, const u8* from, u64 stride, u32 bytes, int runs, u32 barrier) const {
    const int together = fetchers * 512, own = (thread() - THREADS) * 16;
    u64 policy = eviction<ONCE>();
    NO_UNROLL for (int run = 0; run < runs; run++) {
      u32 next_to = shared_address(to) + run * bytes + own;
      const u8* next_from = from + run * stride + own;
      auto start = [&](int at) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                     ::"r"(next_to + at), "l"(next_from + at), "l"(policy) : "memory");
      };
      int left = bytes;
      NO_UNROLL for (; left >= 8 * together; left -= 8 * together, next_to += 8 * together, next_from += 8 * together)
        UNROLL for (int n = 0; n < 8; n++) start(n * together);
      UNROLL for (int n = 0; n < 8; n++)
        if (own + n * together < left) start(n * together);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }
#endif

  static INLINE void await(u32 barrier, u32 piece) {
    NO_UNROLL for (u32 done = 0; !done;)
      asm volatile("{.reg .pred p; " MBARRIER_WAIT ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done) : "r"(barrier), "r"(piece / RING_SLOTS % 2) : "memory");
  }
};
