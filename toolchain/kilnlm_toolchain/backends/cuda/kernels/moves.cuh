// Before an op of a split module whose weights are on the host: some blocks move them to the GPU, while another has
// the host multiply its share of them. Both sides are timed, and from that the runtime sets the share.
// For a long prompt, the host sends them instead, while the ops before them run.
//
// Op::HOST0 to HOST2 are the host's numbers for the formats. Without Op::ASKS it takes no share.
#pragma once
#include "desk.cuh"
#include "expert_cache.cuh"

// The GPU's side of `kilnlm_runtime.devices.streaming`.
template <class Op> struct AwaitShipment : Stage {
  static constexpr bool MOVES = true;

  static INLINE u32 entry(const PlacedOp& op) { return op.matrix[Projection<Op>::FIRST_MATRIX]; }
  static INLINE int tasks(const Block& block, const PlacedOp& op) { return block.is_streamed() && block.placed(entry(op)).staging; }

  static INLINE void run(Block& block, const PlacedOp& op, int) {
    block.wait();
    if (thread() > 0) return;
    Traffic& traffic = block.traffic();
    u64 signal = atomicAdd(&traffic.reached, 1) + 1 << 32 | entry(op), arrived;
    asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(traffic.desk + DESK_REACHED), "l"(signal) : "memory");
    NO_UNROLL for (int reads = 0; reads < WAIT_LIMIT / 2 && !__ldcv(&traffic.spoiled); reads++) {
      asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(arrived) : "l"(traffic.arrived + reads % 2) : "memory");
      if (arrived == entry(op)) return __stcg(traffic.arrived + reads % 2, 0);
    }
    block.give_up();
  }
};

// Task 0 is the host's. `Self` has `is_moved`, and `move` and `ask`, which return the bytes that they took on.
template <class Self> struct Move : Stage {
  static constexpr bool MOVES = true;
  static constexpr int WORK_BYTES = (FEW_ROWS + THREADS + 1) * 4;

  static INLINE int tasks(const Block& block, const PlacedOp& op) {
    return Self::is_moved(block, op) && !block.is_streamed() ? 1 + movers(block) : 0;
  }

  // The host rounds otherwise, so it has no part in a call whose bits must be repeatable.
  static INLINE int host_share(const Block& block, const PlacedOp& op) {
    const Control& control = block.control();
    bool shares = Self::ASKS && Self::is_moved(block, op) && control.arithmetic == FASTEST && control.rows <= FEW_ROWS;
    return shares ? block.traffic().host_shares[control.rows - 1] : 0;
  }

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    if (thread() <= FEW_ROWS) squares()[thread()] = 0;
    block.wait();
    NO_UNROLL for (; task <= movers(block); task += block.blocks) {
      u64 started = nanoseconds(), bytes = 0;
      if (task) bytes = Self::move(block, op, task - 1), fence_bulk_copies();
      else if constexpr (Self::ASKS) bytes = block.host_share ? Self::ask(block, op) : 0;
      if (!Self::ASKS || !bytes || task > 1 || thread() || !block.host_share) continue;
      auto& tally = block.traffic().tallies[block.control().rows - 1][task ? BUS : HOST];
      atomicAdd(&tally.bytes, bytes), atomicAdd(&tally.nanoseconds, nanoseconds() - started);
    }
  }

 protected:
  static INLINE float* squares() { return (float*)work_area(); }

  // Enough to fill the bus while the host's memory is busy. More would only queue before the host's answers.
  static INLINE int movers(const Block& block) { return min(40, max(block.blocks - 1, 1)); }

  static INLINE u64 copy(const Block& block, int mover, u8* to, const u8* from, u64 bytes) {
    u32 count = bytes / 16, stride = movers(block) * THREADS;
    NO_UNROLL for (u32 i = mover * THREADS + thread(); i < count; i += 2 * stride) {
      uint4 first = __ldcs((const uint4*)from + i), second = {};
      if (i + stride < count) second = __ldcs((const uint4*)from + i + stride);
      __stcg((uint4*)to + i, first);
      if (i + stride < count) __stcg((uint4*)to + i + stride, second);
    }
    return bytes;
  }
};

template <class Op> constexpr int host_format(int matrix) { return matrix == 0 ? Op::HOST0 : matrix == 1 ? Op::HOST1 : Op::HOST2; }

// The host takes the last groups of tiles, and this block finishes those. See `Projection::needed_groups`.
template <class Op> struct MoveProjection : Move<MoveProjection<Op>> {
  using Base = Move<MoveProjection<Op>>;
  using P = Projection<Op>;
  static constexpr bool ASKS = Op::ASKS;
  static constexpr int SIDES = P::SIDES, MATRICES = SIDES + (Op::N1 > 0) + (Op::N2 > 0);

  static INLINE bool is_moved(const Memory& memory, const PlacedOp& op) { return !memory.placed(op.matrix[0]).slots; }

  static INLINE u64 move(const Block& block, const PlacedOp& op, int mover) {
    u64 bytes = 0;
    NO_UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
      const PlacedMatrix& placed = block.placed(op.matrix[matrix]);
      bytes += Base::copy(block, mover, placed.at, placed.host, moved_tiles(block, matrix / SIDES) * P::tile_bytes(matrix));
    }
    return bytes;
  }

  static INLINE u64 ask(const Block& block, const PlacedOp& op) {
    Desk desk{block};
    if (!desk.is_open()) return 0;
    u64 bytes = 0, tasks = 0;
    float* results = desk.results();
    NO_UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
      u64 first = moved_tiles(block, matrix / SIDES), tiles = P::tiles(matrix / SIDES) - first, rows = block.rows();
      const u8* weights = block.placed(op.matrix[matrix]).host + first * P::tile_bytes(matrix);
      if (thread() == 0)
        desk.post(matrix, {weights, desk.inputs(), results, (u64)host_format<Op>(matrix), P::SPANS, tiles, rows}, tasks);
      tasks += Desk::tasks(P::SPANS, tiles), bytes += tiles * P::tile_bytes(matrix), results += rows * tiles * TILE;
    }
    desk.write_rows<Op>(op, Base::squares());
    if (desk.ask(tasks)) finish(block, op, desk.results());
    return bytes;
  }

 private:
  static INLINE int moved_tiles(const Block& block, int part) {
    if constexpr (ASKS) {
      constexpr int GROUP = Op::TASK_TILES, ONE = P::template groups<GROUP>(1), TWO = P::template groups<GROUP>(2);
      int groups = P::template needed_groups<GROUP>(block) - (part == 0 ? 0 : part == 1 ? ONE : TWO);
      return min(max(groups, 0) * GROUP, P::tiles(part));
    }
    return P::tiles(part);
  }

  static INLINE void finish(const Block& block, const PlacedOp& op, const float* results) {
    Sink<Op> sink{block, op};
    NO_UNROLL for (int part = 0; part < MATRICES / SIDES; part++) {
      int first = moved_tiles(block, part) * TILE, width = P::tiles(part) * TILE - first, all = block.rows() * width;
      NO_UNROLL for (int i = 4 * thread(); i < all; i += 4 * THREADS) {
        int row = i / width, n = first + i % width;
        float sums[4][SIDES];
        u64 unused;
        Desk::read(results + i, all, P::norm_scale(Base::squares()[row]), sums);
        UNROLL for (int e = 0; e < 4; e++)
          if (n + e < P::outputs(part))
            sink.put(sink.row(part, block.first_row + row), n + e, P::value(block, op, part, n + e, sums[e]), unused);
      }
      results += SIDES * all;
    }
  }
};

// The host takes whole experts, in two requests, between which this block opens their gates. It leaves the results
// of the second at the desk, as [row][choice][output], and `RowExperts` adds them.
template <class Op> struct MoveExperts : Move<MoveExperts<Op>> {
  using Base = Move<MoveExperts<Op>>;
  using Opening = typename Op::Opening;
  using Closing = typename Op::Closing;
  using P = Projection<Opening>;
  using Q = Projection<Closing>;
  static constexpr bool ASKS = Opening::ASKS;
  static constexpr int SIDES = P::SIDES, USED = Opening::USED, HIDDEN = P::tiles(0) * TILE, WIDTH = Q::tiles(0) * TILE;

  static INLINE bool is_moved(const Memory& memory, const PlacedOp& op) {
    return memory.placed(op.matrix[0]).slots < Opening::COUNT;
  }

  static INLINE u64 move(const Block& block, const PlacedOp& op, int mover) {
    u64 bytes = 0;
    NO_UNROLL for (int rank = 0, moved = __ldcg(&block.traffic().moved); rank < moved; rank++) {
      int expert = block.traffic().experts[rank], slot = block.placed(op.matrix[0]).uses[expert].slot;
      NO_UNROLL for (int n = 0; n <= SIDES; n++) {
        const PlacedMatrix& placed = block.placed(op.matrix[n == SIDES ? 2 : n]);
        u64 size = expert_bytes(n);
        if (slot != ON_HOST) bytes += Base::copy(block, mover, placed.in_slot(slot, size), placed.host + expert * size, size);
      }
    }
    return bytes;
  }

  static INLINE u64 ask(const Block& block, const PlacedOp& op) {
    Desk desk{block};
    int *count = (int*)Base::squares() + FEW_ROWS, *choices = count + 1;  // each one's row and expert
    int row = min(thread() / USED, block.rows() - 1), job = -1;
    int expert = chosen_expert<Opening>(block, op, block.first_row + row, thread() % USED);
    if (thread() < block.rows() * USED && block.placed(op.matrix[0]).uses[expert].slot == ON_HOST)
      choices[job = atomicAdd(count, 1)] = expert * FEW_ROWS + row;
    if (!desk.is_open() || !*count) return 0;

    constexpr int OPENING_TASKS = Desk::tasks(P::SPANS, P::tiles(0)), CLOSING_TASKS = Desk::tasks(Q::SPANS, Q::tiles(0));
    UNROLL for (int side = 0, index = job * SIDES; side < SIDES; side++, index++) {
      if (job < 0) break;
      Job own{block.placed(op.matrix[side]).host + expert * expert_bytes(side), desk.inputs() + row * P::SPANS * RECORD_BYTES,
          desk.results() + index * HIDDEN, (u64)host_format<Opening>(side), P::SPANS, P::tiles(0), 1};
      desk.post(index, own, index * OPENING_TASKS);
    }
    desk.write_rows<Opening>(op, Base::squares());
    if (!desk.ask(*count * SIDES * OPENING_TASKS)) return 0;

    if (job >= 0) {
      Job own{block.placed(op.matrix[2]).host + expert * expert_bytes(SIDES), desk.inputs() + job * Q::SPANS * RECORD_BYTES,
          desk.results() + thread() * WIDTH, (u64)host_format<Closing>(0), Q::SPANS, Q::tiles(0), 1};
      desk.post(job, own, job * CLOSING_TASKS);
    }
    desk.write_inputs<Q::SPANS>(*count, [&](int job, int n, float (&x)[4], bool) {
      float sums[4][SIDES], scale = P::norm_scale(Base::squares()[choices[job] % FEW_ROWS]);
      Desk::read(desk.results() + job * SIDES * HIDDEN + min(n, HIDDEN - 4), HIDDEN, scale, sums);
      UNROLL for (int e = 0; e < 4; e++)
        x[e] = n + e < Opening::N0 ? P::value(block, op, 0, n + e, sums[e], choices[job] / FEW_ROWS) : 0;
    });
    desk.ask(*count * CLOSING_TASKS);
    u64 each = expert_bytes(0) + (SIDES - 1) * expert_bytes(1) + expert_bytes(SIDES);
    return (__ldcg(&block.traffic().missed) - __ldcg(&block.traffic().moved)) * each;
  }

 private:
  static INLINE u64 expert_bytes(int n) { return n == SIDES ? Q::tiles(0) * Q::tile_bytes(0) : P::tiles(0) * P::tile_bytes(n); }
};
