// What every kernel shares: the table's records, and the state buffer. `memory.py` lays the state out:
//
//     Control | rows[3][CHUNK] | clocks[OPS + 1] | winners | attention's splits | activations
//     then, for each slot: [layer][K, V][KV head][position][padded head size]
//     then the GEMMs' scratch, which a lean state lacks
//
// An activation is float[CHUNK][its width, padded to whole spans]. The padding holds rubbish.
#pragma once
#include "constants.h"
#include "formats.cuh"

constexpr int THREADS = 32 * WARPS;  // that compute; the step kernel may have one more warp, to fetch weights
constexpr u32 ABSENT = ~0u;

// One op of the step. Offsets count ALIGNMENT bytes: into the state for `in` and `out`, else the weights.
struct Record {
  u32 kind;        // its place in the list Kinds
  u32 waits;       // whether all earlier ops must be complete
  u32 first_task;  // spreads the tasks of small ops over different blocks
  u32 in[4], out[3], matrix[3], bias[3], norm[2];
  u32 layer, window;
};

struct Control {
  int blocks;    // the GPU's multiprocessors: so many blocks are sure to be resident together
  int capacity;  // positions in a slot
  int slots, lean;
  u64 gemm_scratch_at;
  int rows, ops, timed, steps_taken;  // of the current call
  int failed;                         // a bounded wait ran out, or a lean state was given many rows
  int stop[STOP_TOKENS];
  alignas(128) u32 arrivals;
  alignas(128) u32 finished_splits[MAX_BLOCKS];
  u32 seen_multiprocessors[MAX_MULTIPROCESSOR_ID];
};
static_assert(sizeof(Control) <= ROWS_AT);

struct Memory {
  const u8* weights;
  u8* state;

  INLINE Control& control() const { return *(Control*)state; }
  INLINE int* tokens() const { return (int*)(state + ROWS_AT); }
  INLINE int* slots() const { return tokens() + CHUNK; }
  INLINE int* positions() const { return tokens() + 2 * CHUNK; }
  INLINE u64* clocks() const { return (u64*)(state + CLOCKS_AT); }
  INLINE u64* winners(int step) const { return (u64*)(state + WINNERS_AT) + step * MAX_BATCH; }
  INLINE const u8* matrix(u32 offset) const { return weights + (u64)offset * ALIGNMENT; }
  INLINE const float* vector(u32 offset) const { return (const float*)matrix(offset); }
  INLINE float* activation(u32 offset, int width, int row) const {
    return (float*)(state + (u64)offset * ALIGNMENT) + row * round_up(width, SPAN);
  }

  // Notes when the last block of an op ended.
  INLINE void stamp(int op) const { atomicMax(clocks() + op + 1, nanoseconds()); }
};

// A logit and its token as one number, whose maximum is the greedy choice. What is not finite beats all.
INLINE u64 winner_key(float logit, int token) {
  u32 bits = __float_as_uint(logit + 0.0f);  // -0 ties with 0
  if ((bits & 0x7f800000) == 0x7f800000) return ~0ull;
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~(u32)token;
}

INLINE int winner_token(u64 key) { return key == ~0ull ? NOT_FINITE : ~(u32)key; }

INLINE u64 larger(u64 a, u64 b) { return a > b ? a : b; }

// The greatest key of the lanes that differ only in the bits from FROM up to, but without, TO.
template <int FROM, int TO> INLINE u64 lanes_winner(u64 key) {
  UNROLL for (int step = FROM; step < TO; step *= 2) key = larger(key, __shfl_xor_sync(ALL_LANES, key, step));
  return key;
}

INLINE void sync_workers() { sync_threads(1, THREADS); }

// The sum, or the maximum, of one value from each of THREADS threads. `room` has a float for each warp.
template <bool MAXIMUM = false> INLINE float block_reduce(float x, float* room) {
  x = MAXIMUM ? lanes_max<32>(x) : lanes_sum<32>(x);
  sync_workers();
  if (lane() == 0) room[warp()] = x;
  sync_workers();
  x = room[0];
  UNROLL for (int w = 1; w < WARPS; w++) x = MAXIMUM ? fmaxf(x, room[w]) : x + room[w];
  return x;
}
