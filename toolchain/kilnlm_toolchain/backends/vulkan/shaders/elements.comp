// The ops in which a thread makes one element of `y`, by itself.
#include "formats.glsl"

#ifdef PAGE_UNITS
// A recurrent state is a ring of RING positions. Rows find their earlier ones in the call, and then there.
// Mesa's software device loads even in a branch that no thread takes, so no index may be negative.
OwnFloats ring(uint row, uint position) {
  uint64_t page = control.state + uint64_t(page_start(CACHE, control.rows[row].slot, 0, PAGE_UNITS)) * UNIT;
  return OwnFloats(page + page_offset + position % RING * RING_WIDTH * 4);
}
#ifdef OP_RECENT
float own(uint row, uint i) { return control.rows[row].token; }
#else
float own(uint row, uint i) { return get(x, row, i); }
#endif
float earlier(uint row, uint by, uint i, float at_first) {
  uint position = control.rows[row].position;
  if (by > position) return at_first;
  int at = int(row);
  for (uint hops = 0; hops < by && at >= 0; hops++) at = control.rows[max(at, 0)].before;
  return at >= 0 ? own(max(at, 0), i) : ring(row, position - by).at[i];
}
void remember(uint row, uint i) {
  int at = int(row);
  for (uint hops = 0; hops < RING && at >= 0; hops++) at = control.rows[max(at, 0)].after;
  if (at < 0 && i < RING_WIDTH) ring(row, control.rows[row].position).at[i] = own(row, i);
}
#endif

#ifdef OP_LOOKUP
// The host has put the table's rows here, as GGML encodes them.
uint byte_at(uint at) { return Words(mailbox).at[at / 4] >> at % 4 * 8 & 255; }
float half_at(uint at) { return unpackHalf2x16(Words(mailbox).at[at / 4] >> at % 4 * 8).x; }
#endif

float element(uint row, uint i) {
#if defined OP_EMBED
  Row own = control.rows[row];
#if defined BY_POSITION
  uint index = own.position;
#elif defined BY_SEGMENT
  uint index = own.segment;
#else
  uint index = own.token;
#endif
  float value = weight_at(TABLE_TYPE, uint64_t(table), Y_WIDTH, index % TABLE_ROWS, i) * SCALE;
  if (GIVEN != 0 && own.given > 0) value = Floats(control.state + DETAILS_AT + GIVEN_ROWS_AT).at[(own.given - 1) * Y_WIDTH + i];
  return value;
#elif defined OP_GIVEN
  return Floats(control.records + uint64_t(row) * (4 * GIVEN_WIDTH)).at[START + i];
#elif defined OP_ROTATION
  Row own = control.rows[row];
  uint pair = i % (Y_WIDTH / 2);
  int position = int(own.position - ANCHORED * control.drafted);
  float frequency = frequencies.at[pair];
#ifdef HAS_LONG
  if (own.token >= LONG_MARK || own.position >= LONG_SHORT_CONTEXT) frequency = long_frequencies.at[pair];
#endif
#ifdef HAS_AXES
  position += own.offsets[int(axes.at[pair])];
#endif
  // Sines are only accurate within half a turn. The first two parts of a turn have few bits, so multiply exactly.
  precise float angle = position * frequency, turns = roundEven(angle * 0.15915494309);
  precise float rest = angle - turns * 6.25 - turns * 0.033203125 - turns * -1.7817820414e-5;
  return MAGNITUDE * (i == pair ? cos(rest) : sin(rest));
#elif defined OP_JOIN
#define SLICE(n, N) if (i < N##_WIDTH) return get(n##_x, row, N##_START + i); i -= N##_WIDTH;
  SLICE(slices0, SLICES0)
#ifdef HAS_SLICES1
  SLICE(slices1, SLICES1)
#endif
#ifdef HAS_SLICES2
  SLICE(slices2, SLICES2)
#endif
#ifdef HAS_SLICES3
  SLICE(slices3, SLICES3)
#endif
  return 0;
#elif defined OP_CLAMP
  return clamp(get(x, row, i), bounds.at[0], bounds.at[1]);
#elif defined OP_MULTIPLY
  float sum = 0;
  for (uint at = i; at < FOLDS * Y_WIDTH; at += Y_WIDTH) sum += get(x, row, START + at) * GATE(get(by, row, at % BY_WIDTH));
  return sum;
#elif defined OP_EXPERTS
  float sum = 0;
  for (uint choice = 0; choice < USED; choice++) sum += get(x, row * USED + choice, i);
  return sum;
#elif defined OP_CONVOLVE
  const uint TAPS = WEIGHTS_COLUMNS / Y_WIDTH;
  float sum = 0;
  for (uint tap = 0; tap < TAPS; tap++) {
    float weight = weights.at[tap * Y_WIDTH + i];
    sum += weight * earlier(row, (TAPS - 1 - tap) * DILATION, i, 0);
  }
#ifdef HAS_BIAS
  sum += bias.at[i];
#endif
  return GATE(sum);
#elif defined OP_RECENT
  float token = own(row, 0);
  for (uint by = 1; by <= i && (by == 1 || token != END); by++) token = earlier(row, by, 0, END);
  return token;
#elif defined OP_LOOKUP
  uint at = ROWS_AT + (row * Y_WIDTH + i) / 32 * BYTES_OF_32, within = (row * Y_WIDTH + i) % 32;
  const Format f = TABLE_TYPE;
  if (f.low == 32) return mailbox.at[at / 4 + within];
  if (f.brain) return uintBitsToFloat(Words(mailbox).at[(at + 2 * within) / 4] >> within % 2 * 16 << 16);
  if (f.low == 16) return half_at(at + 2 * within);
  uint code = f.low == 8 ? byte_at(at + 2 + within) : byte_at(at + 2 + within % 16) >> within / 16 * 4 & 15;
  return half_at(at) * (bitfieldExtract(int(f.table < 0 ? code : look_up(code, f.table)), 0, 8) - f.zero);
#elif defined OP_POOL && defined POOLING_JOIN
  return get(x, row * GROUP + i / X_WIDTH, i % X_WIDTH);
#elif defined OP_POOL
  uint start = GROUP > 0 ? row * GROUP : control.text_starts[row];
  uint end = GROUP > 0 ? start + GROUP : row + 1 < control.wanted ? control.text_starts[row + 1] : control.count;
#if defined POOLING_CLS
  end = start + 1;
#elif defined POOLING_LAST
  start = end - 1;
#endif
  float sum = 0;
  for (uint at = start; at < end; at++) sum += get(x, at, i);
  return sum / (end - start);
#endif
}

void main() {
  uint row = group.x, i = group.y * THREADS + thread;
  load_levels();
  if (row >= row_count() || i >= Y_WIDTH) return;
#ifdef PAGE_UNITS
  if ((phase & STORES) != 0) remember(row, i);
  if ((phase & COMPUTES) == 0) return;
#endif
  float value = element(row, i);
#ifdef HAS_RESIDUAL
  value += get(residual, row, i);
#endif
  put(y, row, i, value);
}
