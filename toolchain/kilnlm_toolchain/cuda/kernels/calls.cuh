// The small kernels that move a call's arguments into the state, and its results out.
// IREE passes a kernel's bindings first, and then its 32-bit constants.
#pragma once
#include "state.cuh"

#define KERNEL(threads, ...) extern "C" __global__ void __launch_bounds__(threads, ##__VA_ARGS__)

// IREE does not say how large the GPU is, and its launches are not cooperative. So many short blocks
// count the multiprocessors that they land on. The state is all zeros before.
KERNEL(THREADS) open_state(u8* state, int capacity, int slots, int lean) {
  if (threadIdx.x > 0) return;
  Control& control = *(Control*)state;
  u32 id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  if (!atomicExch(control.seen_multiprocessors + id % MAX_MULTIPROCESSOR_ID, 1)) atomicAdd(&control.blocks, 1);
  control.capacity = capacity, control.slots = slots, control.lean = lean;
  // A GEMM on a lean state is reported as a failure, and must only stay inside the state until then.
  control.gemm_scratch_at = lean ? ACTIVATIONS_AT : SCRATCH_BYTES + POSITION_BYTES * capacity * slots;
}

// Modules can be called without Python's checks, so a row is kept inside the cache.
KERNEL(THREADS) load_rows(const int* rows, u8* state, int count, int steps, int ops, int timed) {
  Memory memory{nullptr, state};
  Control& control = memory.control();
  for (int i = threadIdx.x; i < min(count, CHUNK); i += THREADS) {
    memory.tokens()[i] = rows[i];
    memory.slots()[i] = max(0, min(rows[count + i], control.slots - 1));
    memory.positions()[i] = max(0, min(rows[2 * count + i], control.capacity - steps));
  }
  for (int i = threadIdx.x; i < max(min(count, CHUNK), steps * MAX_BATCH); i += THREADS) memory.winners(0)[i] = 0;
  for (int i = threadIdx.x; i < MAX_BLOCKS; i += THREADS) control.finished_splits[i] = 0;
  if (threadIdx.x > 0) return;
  control.rows = min(count, CHUNK), control.ops = ops, control.timed = timed;
  control.steps_taken = control.arrivals = 0;
  control.failed = control.lean && count > MAX_BATCH;
  memory.clocks()[0] = nanoseconds();
}

KERNEL(THREADS) load_stop(const int* stop, u8* state) {
  if (threadIdx.x < STOP_TOKENS) ((Control*)state)->stop[threadIdx.x] = stop[threadIdx.x];
}

// Tokens as [steps][width], from the winners of the rows from `first` on.
KERNEL(THREADS) report_tokens(u8* state, int* tokens, int steps, int first, int width) {
  Memory memory{nullptr, state};
  const Control& control = memory.control();
  for (int i = threadIdx.x; i < steps * width; i += THREADS) {
    int step = i / width;
    tokens[i] = control.failed ? TIMED_OUT
                : step < control.steps_taken ? winner_token(memory.winners(step)[first + i % width]) : NO_TOKEN;
  }
}

KERNEL(THREADS) report_steps(u8* state, int* steps) {
  if (threadIdx.x == 0) *steps = ((Control*)state)->steps_taken;
}

KERNEL(THREADS) report_residual(u8* state, float* out) {
  Memory memory{nullptr, state};
  const float* row = memory.activation(RESIDUAL, WIDTH, blockIdx.y);
  for (int i = threadIdx.x; i < WIDTH; i += THREADS)
    out[blockIdx.y * WIDTH + i] = memory.control().failed ? __int_as_float(TIMED_OUT) : row[i];
}

// Nanoseconds from the end of all earlier ops to the end of each.
KERNEL(THREADS) report_clocks(u8* state, u64* out) {
  if (threadIdx.x > 0) return;
  const u64* clocks = Memory{nullptr, state}.clocks();
  u64 before = clocks[0];
  for (int op = 0; op < OPS; op++) {
    u64 after = larger(before, clocks[op + 1]);
    out[op] = after - before, before = after;
  }
}

// Wraps a kernel that does all or part of one op, for many rows. The head's are dispatched only when wanted.
template <class Work> INLINE void run_op(const u8* weights, u8* state, int index, Work work) {
  Memory memory{weights, state};
  if (index >= memory.control().ops && index < OPS - 1) return;
  work(memory);
  if (threadIdx.x == 0 && memory.control().timed) memory.stamp(index);
}
