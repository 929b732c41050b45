// Tiled attention for many rows, on the tensor cores (sm_80), after `store_heads`. The cache is f16.
//
// A block takes one head of 64 rows, 16 to a warp, and passes over the positions in tiles with a running
// softmax. Rows of different slots may share a block, which then makes one pass for each slot.
//
// Shared memory: half[2 turns][K, V][POSITIONS][PADDED + 8]; the 8 keep ldmatrix free of bank conflicts.
#pragma once
#include "attend.cuh"

constexpr int FLASH_THREADS = 128, FLASH_ROWS = 64;

// Four 8 x 8 matrices of halves; lanes 8i to 8i + 7 give the rows of the ith.
template <bool TRANSPOSED> INLINE uint4 load_matrices(const u16* row) {
  uint4 r;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(shared_address(row)) : "memory");
  return r;
}

template <class Op> struct Flash {
  using H = Heads<Op>;
  static constexpr int PADDED = H::PADDED, STRIDE = PADDED + 8, POSITIONS = PADDED > 128 ? 32 : 64;
  static constexpr int STEPS = PADDED / 16, TILE_HALVES = POSITIONS * STRIDE, BYTES = 4 * TILE_HALVES * 2;

  // A lane has two rows, r = 0 and 1, as in an mma's sums.
  Half2 q[STEPS][4];
  float mixed[2 * STEPS][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  INLINE void run(const Memory& memory, const Record& op) {
    int rows = memory.control().rows, capacity = memory.control().capacity, head = blockIdx.x;
    int first_row = (gridDim.y - 1 - blockIdx.y) * FLASH_ROWS;  // the longest first
    int own = first_row + warp() * 16 + lane_row();
    load_queries(memory, op, own, rows, head);

    int slots[2], positions[2];  // of the block's rows, two to a lane; the slot is -1 once it is done
    UNROLL for (int i = 0, row = first_row + lane(); i < 2; i++, row += 32)
      slots[i] = row < rows ? memory.slots()[row] : -1, positions[i] = memory.positions()[row];
    for (int slot; (slot = __reduce_max_sync(ALL_LANES, max(slots[0], slots[1]))) >= 0;) {
      int earliest = capacity, latest = 0, ends[2];
      UNROLL for (int i = 0; i < 2; i++) {
        if (slots[i] == slot)
          earliest = min(earliest, positions[i]), latest = max(latest, positions[i]), slots[i] = -1;
        int row = own + 8 * i;
        ends[i] = row < rows && memory.slots()[row] == slot ? memory.positions()[row] + 1 : 0;
      }
      pass(op, H::cache(memory, op, capacity, slot, KEY, head / H::GROUP),
           H::cache(memory, op, capacity, slot, VALUE, head / H::GROUP),
           H::first_seen(op, __reduce_min_sync(ALL_LANES, earliest)), __reduce_max_sync(ALL_LANES, latest) + 1, ends);
    }

    UNROLL for (int r = 0; r < 2; r++) {
      float scale = 1 / lanes_sum<4>(total[r]);
      UNROLL for (int n = 0; n < 4 * STEPS; n++) {
        int i = n / 2 * 8 + 2 * lane_quarter() + n % 2;
        if (own + 8 * r < rows && i < H::SIZE)
          H::output(memory, op, own + 8 * r, head)[i] = mixed[n / 2][2 * r + n % 2] * scale;
      }
    }
  }

 private:
  static INLINE u16* tile(int turn, Role role) { return (u16*)shared + (2 * turn + (role == VALUE)) * TILE_HALVES; }

  INLINE void load_queries(const Memory& memory, const Record& op, int own, int rows, int head) {
    UNROLL for (int n = 0; n < 4 * STEPS; n++) {
      int row = own + n % 2 * 8, i = n / 2 * 8 + 2 * lane_quarter();
      const float* x = H::input(memory, op, QUERY, row, head);
      q[n / 4][n % 4] = Half2::rounded(row < rows && i < H::SIZE ? x[i] : 0,
                                       row < rows && i + 1 < H::SIZE ? x[i + 1] : 0);
    }
  }

  // Positions from `end` on become zeros: what the cache holds there may be anything.
  static INLINE void start_tiles(int turn, const Cached* keys, const Cached* values, int first, int end) {
    for (int i = threadIdx.x; i < POSITIONS * PADDED / 8; i += FLASH_THREADS) {
      int n = i / (PADDED / 8), element = i % (PADDED / 8) * 8, from = min(first + n, end - 1) * PADDED + element;
      start_copy(tile(turn, KEY) + n * STRIDE + element, keys + from, first + n < end);
      start_copy(tile(turn, VALUE) + n * STRIDE + element, values + from, first + n < end);
    }
    close_copy_group();
  }

  INLINE void pass(const Record& op, const Cached* keys, const Cached* values, int first, int end,
                   const int (&ends)[2]) {
    __syncthreads();
    start_tiles(0, keys, values, first, end);
    NO_UNROLL for (int turn = 0; first < end; first += POSITIONS, turn ^= 1) {
      await_copy_groups<0>();
      __syncthreads();
      if (first + POSITIONS < end) start_tiles(turn ^ 1, keys, values, first + POSITIONS, end);
      float scores[POSITIONS / 8][4] = {};
      score(tile(turn, KEY), scores);
      UNROLL for (int r = 0; r < 2; r++) soften(scores, r, H::first_seen(op, ends[r] - 1) - first, ends[r] - first);
      mix(tile(turn, VALUE), scores);
    }
  }

  INLINE void score(const u16* keys, float (&scores)[POSITIONS / 8][4]) const {
    keys += (lane() / 16 * 8 + lane() % 8) * STRIDE + lane() / 8 % 2 * 8;
    UNROLL for (int step = 0; step < STEPS; step++) {
      UNROLL for (int n = 0; n < POSITIONS / 8; n += 2) {
        uint4 b = load_matrices<false>(keys + n * 8 * STRIDE + step * 16);
        mma(scores[n], q[step], b.x, b.y);
        mma(scores[n + 1], q[step], b.z, b.w);
      }
    }
  }

  // Turns row r's scores into weights. It sees the tile's positions from `from` up to `to`.
  INLINE void soften(float (&scores)[POSITIONS / 8][4], int r, int from, int to) {
    float highest = top[r];
    UNROLL for (int n = 0; n < POSITIONS / 4; n++) {
      int at = n / 2 * 8 + 2 * lane_quarter() + n % 2;
      float& score = scores[n / 2][2 * r + n % 2];
      score = at >= from && at < to ? score * (Op::SCALE * LOG2_E) : minus_infinity();
      highest = fmaxf(highest, score);
    }
    highest = lanes_max<4>(highest);
    float fade = fast_exp2(top[r] - highest);
    top[r] = highest, total[r] *= fade;
    UNROLL for (int n = 0; n < 4 * STEPS; n++) mixed[n / 2][2 * r + n % 2] *= fade;
    UNROLL for (int n = 0; n < POSITIONS / 4; n++) {
      float& score = scores[n / 2][2 * r + n % 2];
      total[r] += score = fast_exp2(score - highest);
    }
  }

  INLINE void mix(const u16* values, const float (&weights)[POSITIONS / 8][4]) {
    values += lane() % 16 * STRIDE + lane() / 16 * 8;
    UNROLL for (int n = 0; n < POSITIONS / 8; n += 2) {
      Half2 a[4];
      UNROLL for (int i = 0; i < 4; i++)
        a[i] = Half2::rounded(weights[n + i / 2][i % 2 * 2], weights[n + i / 2][i % 2 * 2 + 1]);
      UNROLL for (int step = 0; step < STEPS; step++) {
        uint4 b = load_matrices<true>(values + n * 8 * STRIDE + step * 16);
        mma(mixed[2 * step], a, b.x, b.y);
        mma(mixed[2 * step + 1], a, b.z, b.w);
      }
    }
  }
};
