// Reads the packed matrices of `formats.py`, which also defines a `Format` for each type.
//
// A block is 32 weights of a row, and a tile is 16 rows. A tile has up to five planes, each [block][row]:
// the codes' low bits, their high bits, two of steps, and the scales (one for `span` blocks).
// Byte i of a block's code word j is weight 4j + i. A field of w bits has w words: code word j is in word j % w.
// A type with a grid has two planes: the bits that `grids.py` describes, with no gaps, and the scales.

const uint TILE = 16;
const uint NO_STEPS = 0, ONE_STEP = 1, TWO_STEPS = 2, STEP_AND_MINIMUM = 3, NIBBLE_STEPS = 4, SIX_BIT_STEPS = 5;

struct Grid { uint point_size, index_bits, flags, steps, step_bits; };

struct Format {
  uint low, high;  // bits of a weight. Floats have 16 or 32.
  bool brain;      // whether 16 bits are BF16
  int zero;        // the code of the level 0
  int table;       // or, unless it is negative, where its 16 levels start in LEVELS. A grid's points follow them.
  uint steps, step_bits, scale_bits, span;
  float unit;
  Grid grid;
};
FORMATS

struct Raw {
  uvec4 low[8];
  uvec2 high;
  uint steps, more_steps, scale;
};

// weight = scale * code + offset, with a scale and an offset for each half. Codes are signed bytes.
struct Block {
  int codes[8];
  vec2 scale, offset;
};

#ifdef LEVELS
const uint level_list[] = LEVELS;
const uint LEVEL_WORDS = level_list.length();
shared uint levels[LEVEL_WORDS];
void load_levels() {
  for (uint i = thread; i < LEVEL_WORDS; i += THREADS) levels[i] = level_list[i];
  barrier();
}
uint look_up(uint codes, uint table) {
  uvec4 at = table + (uvec4(codes) >> uvec4(0, 8, 16, 24) & 15);
  return levels[at.x] | levels[at.y] << 8 | levels[at.z] << 16 | levels[at.w] << 24;
}
uint two_points(uint table, uint pair) { return levels[table + 16 + pair]; }
#else
const uint LEVEL_WORDS = 0;
void load_levels() {}
uint two_points(uint table, uint pair) { return 0; }
uint look_up(uint codes, uint table) { return codes; }
#endif

bool is_float(const Format f) { return f.low > 8; }
bool has_grid(const Format f) { return f.low == 0; }
bool has_halves(const Format f) { return f.steps == TWO_STEPS || f.steps >= NIBBLE_STEPS; }
uint tile_bytes(const Format f, uint blocks) {
  return 2 * (blocks * (32 * (f.low + f.high) + f.step_bits) + blocks / f.span * f.scale_bits);
}

// It only loads, so that a caller can do that early.
Raw load_block(const Format f, uint64_t tile, uint blocks, uint block, uint row) {
  Raw raw;
  uint item = block * TILE + row, first_bits = f.steps == SIX_BIT_STEPS ? 8 : f.step_bits;
  if (has_grid(f)) {
    UNROLL for (uint i = 0; i < 5; i++)
      raw.low[i / 4][i % 4] = 32 * i < f.step_bits + 31 ? Words(tile).at[item * f.step_bits / 32 + i] : 0;
    raw.scale = Words(tile + blocks * 2 * f.step_bits).at[(block / f.span * TILE + row) / 2];
    return raw;
  }
  UNROLL for (uint i = 0; i < 8; i++)
    if (4 * i < f.low && f.low > 2) raw.low[i] = FourWords(tile).at[(block * (f.low / 4) + i) * TILE + row];
  if (f.low == 2) raw.low[0] = TwoWords(tile).at[item].xyxy;
  if (is_float(f)) return raw;
  tile += blocks * 64 * f.low;
  raw.high = f.high == 2 ? TwoWords(tile).at[item] : uvec2(f.high == 1 ? Words(tile).at[item] : 0);
  tile += blocks * 64 * f.high;
  raw.steps = f.steps != NO_STEPS ? Words(tile).at[item / (32 / max(first_bits, 1))] : 0;
  raw.more_steps = f.steps == SIX_BIT_STEPS ? Words(tile + blocks * 16).at[item / 8] : 0;
  raw.scale = Words(tile + blocks * 2 * f.step_bits).at[(block / f.span * TILE + row) / (32 / max(f.scale_bits, 1))];
  return raw;
}

uint field(uint word, uint bits, uint j) { return word >> j / bits * bits & ((1u << bits) - 1) * 0x01010101u; }
vec2 unsigned_pair(uint word, int at, int apart, int bits) {
  return vec2(bitfieldExtract(word, at, bits), bitfieldExtract(word, at + apart, bits));
}

uint bits_at(uvec4 words, const uint at, const uint count) {
  uint bits = words[at / 32] >> at % 32;
  if (at % 32 + count > 32) bits |= words[min(at / 32 + 1, 3)] << (32 - at % 32) % 32;
  return bits & (1u << count) - 1;
}

// Of the jth four weights.
uint flags_of(const Grid grid, uvec4 words, const uint j) {
  const uint start = 32 / grid.point_size * grid.index_bits, each = grid.flags / 4;
  uint eight = bits_at(words, start + j / 2 * each, max(each, 1));
  if (each == 7) eight |= uint(bitCount(eight)) % 2 << 7;
  return each < 7 ? 15 * eight : eight >> j % 2 * 4 & 15;
}

Block decode_points(const Format f, Raw raw, uint row) {
  const Grid grid = f.grid;
  const uint quads = grid.point_size / 4, width = 4 / quads;  // of a point, and a coordinate's bits
  uint skipped = row * f.step_bits % 32;
  uvec4 words = raw.low[0] >> skipped | uvec4(raw.low[0].yzw, raw.low[1].x) << 1 << 31 - skipped;
  Block block;
  UNROLL for (uint j = 0; j < 8; j++) {
    uint index = bits_at(words, j / quads * grid.index_bits, grid.index_bits);
    uint coordinates = two_points(f.table, index / 2) >> index % 2 * 4 + j % quads * width;
    uint flags = flags_of(grid, words, j) * 0x01020408u & 0x08080808u;  // bit i goes to byte i
    block.codes[j] = int(look_up(coordinates & ((1u << width) - 1) * 0x01010101u | flags, f.table));
  }
  uint first = bits_at(words, f.step_bits - grid.steps * grid.step_bits, grid.step_bits);
  vec2 steps = 2 * vec2(first, bits_at(words, f.step_bits - grid.step_bits, grid.step_bits)) + 1;
  block.scale = unpackHalf2x16(raw.scale >> row % 2 * 16).x * f.unit * steps;
  block.offset = vec2(0);
  return block;
}

Block decode(const Format f, Raw raw, uint row) {
  if (has_grid(f)) return decode_points(f, raw, row);
  const uint low = max(f.low, 1);
  Block block;
  UNROLL for (uint j = 0; j < 8; j++) {
    uint codes = field(raw.low[j % low / 4][j % low % 4], min(low, 8), j);
    if (f.high > 0) codes |= field(raw.high[j % 2], max(f.high, 1), j) << f.low;
    block.codes[j] = int(f.table < 0 ? codes : look_up(codes, f.table));
  }
  uint scale = raw.scale >> row * f.scale_bits % 32, steps = raw.steps >> row * (f.step_bits & ~4u) % 32;
  vec2 factors = f.scale_bits == 8 ? vec2(uintBitsToFloat(scale << 24 >> 1)) : unpackHalf2x16(scale);
  vec2 step = vec2(1), minimum = vec2(f.scale_bits == 32 ? 1 : 0);
  if (f.steps == ONE_STEP) step = vec2(bitfieldExtract(int(steps), 0, 8));
  if (f.steps == TWO_STEPS) step = vec2(bitfieldExtract(int(steps), 0, 8), bitfieldExtract(int(steps), 8, 8));
  if (f.steps == STEP_AND_MINIMUM) step = unsigned_pair(steps, 0, 0, 8), minimum = -unsigned_pair(steps, 8, 0, 8);
  if (f.steps == NIBBLE_STEPS) step = unsigned_pair(steps, 0, 8, 4), minimum = -unsigned_pair(steps, 4, 8, 4);
  if (f.steps == SIX_BIT_STEPS)
    step = unsigned_pair(steps, 0, 4, 4) + 16 * unsigned_pair(raw.more_steps >> row * 4 % 32, 0, 2, 2) - 32;
  block.scale = factors.x * f.unit * step;
  block.offset = f.scale_bits == 32 ? factors.y * minimum : block.scale * -f.zero;
  return block;
}

// Weights 4j to 4j + 3 of a block of floats.
vec4 float_weights(const Format f, Raw raw, uint j) {
  if (f.low == 32) return uintBitsToFloat(raw.low[j]);
  uvec2 words = j % 2 == 0 ? raw.low[j / 2].xy : raw.low[j / 2].zw;
  if (f.brain) return uintBitsToFloat(uvec4(words << 16, words & 0xFFFF0000u).xzyw);
  return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}

float weight_at(const Format f, uint64_t matrix, uint columns, uint row, uint column) {
  uint blocks = CEIL_DIV(columns, 32);
  Raw raw = load_block(f, matrix + uint64_t(row / TILE) * tile_bytes(f, blocks), blocks, column / 32, row % TILE);
  float weight;
  UNROLL for (uint j = 0; j < 8; j++) {
    if (j != column % 32 / 4) continue;
    if (is_float(f)) {
      weight = float_weights(f, raw, j)[column % 4];
    } else {
      Block block = decode(f, raw, row % TILE);
      weight = block.scale[j / 4] * bitfieldExtract(block.codes[j], int(column % 4 * 8), 8) + block.offset[j / 4];
    }
  }
  return weight;
}
