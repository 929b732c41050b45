// The step kernel: runs a range of the table's ops, for several steps. It is the persistent kernel when
// the range is the whole table, and an ordinary one when it is a single op.
#pragma once
#include "attend.cuh"
#include "gemv.cuh"
#include "rowwise.cuh"

template <class... Kind> struct Kinds {
  static constexpr int work_bytes() {
    int bytes = 0;
    return ((bytes = most(bytes, Kind::WORK_BYTES)), ...);
  }
  static constexpr int WORK_BYTES = work_bytes();
  static_assert(((WORK_AREA_AT + round_up(WORK_BYTES, 128) + HAS_RING * Kind::PIECE_BYTES <= SHARED_BYTES) && ...));

  template <class Use> static INLINE void with(u32 kind, Use use) {
    u32 index = 0;
    ((kind == index++ && (use(Kind{}), true)) || ...);
  }
};

INLINE bool is_fetching_warp() { return threadIdx.x >= THREADS; }

// Whether the step before this one was the last. The whole block must ask.
INLINE bool has_stopped(Block& block) {
  if (block.step == 0) return __syncthreads_or(false);
  block.needed = block.expected;
  if (!is_fetching_warp()) block.wait();
  const Control& control = block.control();
  int row = threadIdx.x / STOP_TOKENS;
  bool stop = false;
  if (row < block.end_row) {
    int token = winner_token(__ldcg(block.winners(block.step - 1) + row));
    stop = (token < 0) | (token == control.stop[threadIdx.x % STOP_TOKENS]) | __ldcg(&control.failed) |
           (__ldcg(&control.steps_taken) < block.step);
  }
  return __syncthreads_or(stop);
}

// With `last_only`, the ops take only the last row.
template <class All>
INLINE void run_steps(const u8* weights, u8* state, const Record* table, int first_op, int end_op,
                      int first_step, int steps, int last_only) {
  Block block(weights, state, All::WORK_BYTES, 0);
  if (blockIdx.x >= block.blocks) return;
  if (last_only) block.first_row = block.end_row - 1;
  bool alone = end_op - first_op == 1, timed = block.control().timed;
  end_op = min(end_op, block.control().ops);
  for (block.step = first_step; block.step < first_step + steps && !has_stopped(block); block.step++) {
    if (is_fetching_warp()) {
      NO_UNROLL for (int index = first_op; HAS_RING && index < end_op; index++) {
        const Record& op = table[index];
        All::with(op.kind, [&](auto kind) {
          if constexpr (HAS_RING) kind.fetch(block, op, block.first_task(op));
        });
      }
      continue;
    }
    // Task 0 of op 0 is block 0's, so every later op sees this.
    if (first_op == 0 && blockIdx.x == 0 && threadIdx.x == 0) block.control().steps_taken = block.step + 1;
    NO_UNROLL for (int index = first_op; index < end_op; index++) {
      const Record& op = table[index];
      if (op.waits) block.needed = block.expected;
      int task = block.first_task(op), tasks;
      All::with(op.kind, [&](auto kind) {
        tasks = kind.tasks(block);
        if (task < tasks) kind.run(block, op, task);
      });
      block.expected += min(tasks, block.blocks);
      if (task < tasks && !alone) block.arrive();
      if (task < tasks && timed && threadIdx.x == 0) block.stamp(index);
    }
  }
}

// The head alone, giving the logits of the rows from `skip` on, unless the call ended before `step`.
template <class Op>
INLINE void run_logits(const u8* weights, u8* state, float* logits, const Record& op, int skip, int step) {
  using Head = Gemv<Op, MAX_BATCH>;
  if (step > 0 && ((Control*)state)->steps_taken <= step) return;
  Block block(weights, state, Head::WORK_BYTES, skip);
  __syncthreads();
  int task = block.first_task(op);
  if (blockIdx.x >= block.blocks || task >= Head::TASKS) return;
  if (!is_fetching_warp()) Head::run(block, op, task, ToLogits<Op>{logits, skip, block.control().failed != 0});
  else if constexpr (HAS_RING) Head::fetch(block, op, task);
}
