// What every shader starts with. `launch.py` puts its settings before this, and its operands after.
// A grid has rows along x. No shader waits for another workgroup, and only those on matrices know a subgroup's size.

layout(local_size_x = THREADS) in;

#define thread gl_LocalInvocationID.x
#define group gl_WorkGroupID
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define POINTER(name, type, alignment) layout(buffer_reference, buffer_reference_align = alignment) buffer name { type at[]; }

const float LOWEST = -3e38;  // stands for minus infinity, and keeps differences finite

readonly restrict POINTER(Floats, float, 4);
readonly restrict POINTER(Quads, vec4, 16);
readonly restrict POINTER(Words, uint, 4);
readonly restrict POINTER(TwoWords, uvec2, 8);
readonly restrict POINTER(FourWords, uvec4, 16);
POINTER(OwnFloats, float, 4);
POINTER(OwnQuads, vec4, 16);
POINTER(OwnWords, uvec4, 16);
coherent POINTER(SharedFloats, float, 4);  // for what another thread writes during the dispatch
coherent POINTER(SharedInts, int, 4);
coherent POINTER(SharedQuads, vec4, 16);

struct Row {
  uint token, slot, position, segment;  // an encoder's slot is its text
  int before, after;                    // the nearest rows of its slot in the call, or -1
  uint ahead, given;
  ivec3 offsets;
  uint guess;  // see `SequenceState`
};

#ifndef CONTROL_ACCESS
#define CONTROL_ACCESS readonly restrict
#endif
// What a call is doing. It belongs to the module, so a recorded dispatch can hold its address.
layout(buffer_reference, buffer_reference_align = 16) CONTROL_ACCESS buffer Control {
  uint count, wanted, skip, room;  // rows: all, those of the result, those before them, and those in the scratch
  uint64_t scratch, state;
  uint slots, pages, pool_start, pool_end;
  uint64_t records, masks, results;
  uint drafted, vocabulary;  // the draft's earlier rows, and the tokens that the head may give
  uint serial, turn, given, rounds;
  uint call[CALL_LENGTH];
  int stop[STOP_TOKENS], line[DRAFT_ROWS];  // `line` is a round's first token, and its drafts
  Row rows[CHUNK];
  uint text_starts[CHUNK];
};

struct Lines {  // of floats in the scratch
  uint place, stride;
};

// IREE's 32 bytes come first. A dispatch takes the rows from `first` on.
layout(push_constant) uniform Push {
  uint64_t bindings, unused;
  uint first_binding, reserved[3];
  Control control;
  uint first, turn_end;
  OPERANDS
} push;
#define control push.control

// The rows of a head, and those after an encoder's pooling, are the result's.
uint row_count() { return min(IN_TAIL != 0 ? control.wanted : control.count, push.turn_end); }

uint64_t line(Lines lines, uint row) {
  return control.scratch + uint64_t(lines.place) * control.room + uint64_t(row) * (4 * lines.stride);
}
float get(Lines lines, uint row, uint i) { return OwnFloats(line(lines, row)).at[i]; }
void put(Lines lines, uint row, uint i, float value) { OwnFloats(line(lines, row)).at[i] = value; }

// Where a page starts, in units. Whatever the table says, it lies in the pool.
uint page_start(uint cache, uint slot, uint page, uint units) {
  uint start = Words(control.state + HEADER_BYTES).at[(cache * control.slots + slot) * control.pages + page];
  return min(max(start, control.pool_start), control.pool_end - units);
}

void sync_memory() { memoryBarrierBuffer(), barrier(); }

// Sums and maxima of a workgroup, in an order that is the same on every device.
shared float of_threads[THREADS];
shared vec4 of_quads[THREADS / 16];
#define PLUS(a, b) ((a) + (b))
#define REDUCTION(name, both) float name(float own) { \
  precise float a = both(own, subgroupShuffleXor(own, 1)); \
  a = both(a, subgroupShuffleXor(a, 2)); \
  if (thread % 4 == 0) of_quads[thread / 16][thread / 4 % 4] = a; \
  barrier(); \
  precise vec4 parts = of_quads[thread % 4]; \
  UNROLL for (uint i = 4; i < THREADS / 16; i += 4) parts = both(parts, of_quads[i + thread % 4]); \
  barrier(); \
  a = both(both(parts.x, parts.y), both(parts.z, parts.w)); \
  a = both(a, subgroupShuffleXor(a, 1)); \
  return a = both(a, subgroupShuffleXor(a, 2)); \
}
REDUCTION(sum_of_all, PLUS)
REDUCTION(largest_of_all, max)

float rms_factor(float squares, uint count, float epsilon) { return inversesqrt(fma(squares, 1.0 / count, epsilon)); }

// The gates, under the names that ops give them. Some drivers' tanh overflows.
float identity(float x) { return x; }
float sigmoid(float x) { return 1 / (1 + exp(x < -80 ? 80 : -x)); }
float silu(float x) { return x * sigmoid(x); }
float safe_tanh(float x) { return abs(x) < 0.1 ? x * (1 - x * x * (1.0 / 3 - x * x * 2 / 15)) : 2 * sigmoid(2 * x) - 1; }
#define tanh safe_tanh
float gelu(float x) { return x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)); }
float squared_relu(float x) { return x < 0 ? 0 : x * x; }
float clamped(float x) { return x = x > CLAMPED_LIMIT ? CLAMPED_LIMIT : x, x * sigmoid(CLAMPED_SLOPE * x); }
float exact_gelu(float x) {  // by Abramowitz and Stegun's 7.1.26
  float t = 1 / (1 + 0.2316419 * abs(x));
  float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  float tail = 0.5 * series * exp(-0.5 * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}
float capped(float x, float cap) { return cap == 0 ? x : cap * tanh(x / max(cap, 1e-30)); }
