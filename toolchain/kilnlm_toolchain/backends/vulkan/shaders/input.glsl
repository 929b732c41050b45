// The input of a projection: rows of `x`, times the norm's weights. The norm's factor is applied to the products.
// With JOINED, the hidden rows of so many experts count as one.

const uint BLOCKS = CEIL_DIV(COLUMNS, 32), ALL_BLOCKS = JOINED * BLOCKS;

uint input_row(uint row) { return IN_HEAD != 0 ? control.skip + row : row; }

vec4 input_quad(uint row, uint i) {
  vec4 values = Quads(line(x, input_row(row) * JOINED)).at[i];
  return COLUMNS % 32 == 0 ? values : mix(vec4(0), values, lessThan(i % (8 * BLOCKS) * 4 + uvec4(0, 1, 2, 3), uvec4(COLUMNS)));
}

float plus_squares(float sum, vec4 a) {
  precise float result = fma(a.w, a.w, fma(a.z, a.z, fma(a.y, a.y, fma(a.x, a.x, sum))));
  return result;
}

#ifdef HAS_NORM
vec4 weighted(vec4 values, uint i) {
  precise vec4 result = values * Quads(norm_weight).at[i];
  return result;
}
float norm_factor(float squares) { return rms_factor(sum_of_all(squares), COLUMNS, NORM_EPSILON); }
#else
vec4 weighted(vec4 values, uint i) { return values; }
float norm_factor(float squares) { return 1; }
#endif

// As bits, magnitudes keep their order, and a NaN is the largest.
uint magnitude(vec4 a, vec4 b) {
  uvec4 bits = max(floatBitsToUint(a) & 0x7FFFFFFFu, floatBitsToUint(b) & 0x7FFFFFFFu);
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

uint bytes_of(ivec4 values) {
  return bitfieldInsert(bitfieldInsert(bitfieldInsert(values.x, values.y, 8, 8), values.z, 16, 8), values.w, 24, 8);
}

// A rounded block is 3 times 16 bytes: 32 codes, then their unit, and the sums of each half and of both, as floats.
// In the scratch, the same block of FEW_ROWS rows lies side by side.
void keep_rounded(uint row, uint block, uint part, uvec4 words);

// Rounds a row to 8 bits, with four threads for each block. Returns the thread's sum of squares.
float round_row(uint row) {
  float squares = 0;
  UNROLL for (uint first = 0; first < 4 * ALL_BLOCKS; first += THREADS) {
    bool real = first + thread < 4 * ALL_BLOCKS;
    uint i = real ? first + thread : thread % 4;
    vec4 a = input_quad(row, 2 * i), b = input_quad(row, 2 * i + 1);
    squares = real ? plus_squares(plus_squares(squares, a), b) : squares;
    a = weighted(a, 2 * i), b = weighted(b, 2 * i + 1);
    uint top = magnitude(a, b);
    top = max(top, subgroupShuffleXor(top, 1));
    top = max(max(top, subgroupShuffleXor(top, 2)), floatBitsToUint(1e-30));
    precise float unit = uintBitsToFloat(top) * (1.0 / 127), inverse_unit = 127 / uintBitsToFloat(top);
    precise vec4 scaled_a = a * inverse_unit, scaled_b = b * inverse_unit;
    ivec4 low = ivec4(roundEven(scaled_a)), high = ivec4(roundEven(scaled_b)), sums = low + high;
    uvec3 own = uvec3(bytes_of(low), bytes_of(high), sums.x + sums.y + sums.z + sums.w);
    uvec3 next = subgroupShuffleXor(own, 1);
    int sum = int(own.z + next.z), other_sum = subgroupShuffleXor(sum, 2);
    precise vec4 factors = unit * vec4(1, sum, other_sum, sum + other_sum);
    if (real && i % 4 < 3)
      keep_rounded(row, i / 4, i % 4 == 1 ? 2 : i % 4 / 2, i % 4 == 1 ? floatBitsToUint(factors) : uvec4(own.xy, next.xy));
  }
  return squares;
}
