// From a row's logits to its token, as `kilnlm_runtime.generation.sampling` would choose it. A workgroup takes a row.
// A line of `logits` has room for as many weights after them.
//
// Nothing is sorted. Top-k, top-p and the draw each bisect for a threshold on the weights, and read only the bundles
// of tokens that lie on both sides of it.
#include "call.glsl"

const uint BUNDLES = THREADS * EACH, PADDED = BUNDLES * BUNDLE;  // a thread has EACH neighbouring bundles
const float LIGHTEST = 1e-30;  // a weight below this counts as none. The heaviest is 1.

shared float lightest[BUNDLES], heaviest[BUNDLES], totals[BUNDLES];
shared int drawn;
coherent POINTER(Counts, ivec4, 16);

uint64_t raw = line(logits, group.x), weights = raw + 4 * PADDED;
uint limit = control.vocabulary;

struct Ranked {
  float logit;
  int token;  // NO_TOKEN if there is none, or NOT_FINITE
};

vec4 quad_of(uint64_t values, uint quad) {
  return mix(vec4(LOWEST), SharedQuads(values).at[quad], lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(limit)));
}

// The best after `last`. Of equals, the lower token comes first.
Ranked best_after(uint64_t values, Ranked last) {
  Ranked best = Ranked(-3.4e38, NO_TOKEN);
  uint largest = 0;
  for (uint first = thread; 4 * first < limit; first += AT_ONCE * THREADS) {
    vec4 quads[AT_ONCE];
    UNROLL for (uint n = 0; n < AT_ONCE; n++) quads[n] = quad_of(values, min(first + n * THREADS, PADDED / 4 - 1));
    UNROLL for (uint i = 0; i < 4 * AT_ONCE; i++) {
      float logit = quads[i / 4][i % 4];
      int token = int(4 * (first + i / 4 * THREADS) + i % 4);
      largest = max(largest, floatBitsToUint(logit) << 1);
      bool is_after = last.token < 0 || logit < last.logit || (logit == last.logit && token > last.token);
      if (logit > best.logit && token < limit && is_after) best = Ranked(logit, token);
    }
  }
  float top = largest_of_all(best.logit);
  float key = largest_of_all(largest >= 0xFF000000u ? -NOT_FINITE : best.logit == top ? -best.token : LOWEST);
  return Ranked(top, -int(key));
}

// Penalties, a mask and biases.
void adjust(Words record, bool has_record, uint number, uint step) {
  uint known = has_record ? record.at[FIELD_HISTORY] : 0, history = FIELDS + CALLED(STEPS);
  SharedInts counts = SharedInts(weights);  // 1 if a token was seen, and 2 more for each time that it is in the answer
  if (known > 0) {
    for (uint quad = thread; 4 * quad < limit; quad += THREADS) SharedQuads(weights).at[quad] = vec4(0);
    sync_memory();
    for (uint i = thread; i < known + step; i += THREADS) {
      uint since = i - known;
      int token = i < known ? int(record.at[history + i])
                : since < control.given ? token_words(since, number).at[0] : control.line[since - control.given + 1];
      if (i < record.at[FIELD_PROMPT]) atomicOr(counts.at[token], 1);
      else atomicAdd(counts.at[token], 2);
    }
    sync_memory();
  }
  vec3 penalties = vec3(1, 0, 0);
  if (known > 0) penalties = uintBitsToFloat(uvec3(record.at[FIELD_REPETITION], record.at[FIELD_PRESENCE], record.at[FIELD_FREQUENCY]));
  Words mask = Words(control.masks + 4ul * number * CALLED(MASK_WORDS));
  for (uint word = thread; 32 * word < limit; word += THREADS) {
    uint allowed = CALLED(MASK_WORDS) > 0 ? mask.at[word] : ~0u;
    UNROLL for (uint quad = 0; quad < 8; quad++) {
      vec4 x = Quads(raw).at[8 * word + quad];
      ivec4 count = known > 0 ? Counts(weights).at[8 * word + quad] : ivec4(0);
      vec4 penalised = mix(x * penalties.x, x / penalties.x, greaterThan(x, vec4(0))) - count / 2 * penalties.z - min(count / 2, 1) * penalties.y;
      x = mix(x, penalised, greaterThan(count, ivec4(0)));
      SharedQuads(weights).at[8 * word + quad] = mix(vec4(LOWEST), x, bvec4(allowed >> 4 * quad & uvec4(1, 2, 4, 8)));
    }
  }
  sync_memory();
  for (uint i = thread; has_record && i < record.at[FIELD_BIASES]; i += THREADS) {
    uint token = record.at[history + known + 2 * i];
    float bias = uintBitsToFloat(record.at[history + known + 2 * i + 1]);
    int old;
    do old = counts.at[token];
    while (atomicCompSwap(counts.at[token], old, floatBitsToInt(intBitsToFloat(old) + bias)) != old);
  }
  sync_memory();
}

#define FOR_BUNDLES for (uint n = 0, at = thread; n < EACH; n++, at += THREADS)
#define FOR_QUADS for (uint quad = (thread * EACH + n) * BUNDLE / 4, end = quad + BUNDLE / 4; quad < end; quad++)

void weigh(uint64_t values, float top, float temperature) {
  FOR_BUNDLES {
    vec4 least = vec4(1), most = vec4(0), total = vec4(0);
    for (uint first = (thread * EACH + n) * BUNDLE / 4, end = first + BUNDLE / 4; first < end; first += AT_ONCE) {
      vec4 quads[AT_ONCE];
      UNROLL for (uint i = 0; i < AT_ONCE; i++) quads[i] = quad_of(values, first + i);
      UNROLL for (uint i = 0; i < AT_ONCE; i++) {
        vec4 x = exp(max((quads[i] - top) / temperature, -200));
        OwnQuads(weights).at[first + i] = x, least = min(least, x), most = max(most, x), total += x;
      }
    }
    lightest[at] = min(min(least.x, least.y), min(least.z, least.w)), heaviest[at] = max(max(most.x, most.y), max(most.z, most.w));
    totals[at] = dot(total, vec4(1));
  }
}

vec4 between(uint quad, float floor, float ceiling) {
  vec4 x = OwnQuads(weights).at[quad];
  return x * step(floor, x) * step(x, vec4(ceiling));
}

// The sum, or the count, of the thread's weights from `floor`, which is above 0, to `ceiling`.
float measure(float floor, float ceiling, bool counting) {
  vec4 sum = vec4(0);
  FOR_BUNDLES {
    if (lightest[at] >= floor && heaviest[at] <= ceiling) {
      sum.x += counting ? BUNDLE : totals[at];
    } else if (heaviest[at] >= floor) {
      FOR_QUADS sum += counting ? sign(between(quad, floor, ceiling)) : between(quad, floor, ceiling);
    }
  }
  return dot(sum, vec4(1));
}

float sum_from(float floor) { return sum_of_all(measure(floor, 1, false)); }
float sum_above(float floor) { return sum_from(uintBitsToFloat(floatBitsToUint(floor) + 1)); }

// The highest floor from which the weights reach `needed`, bit by bit: floats order as their bits do.
float threshold(float needed, bool counting) {
  uint bits = 0;
  for (uint bit = 1u << 29; bit > 0; bit >>= 1)
    if (sum_of_all(measure(uintBitsToFloat(bits | bit), 1, counting)) >= needed) bits |= bit;
  return uintBitsToFloat(bits);
}

// Among the weights from `floor` to `ceiling`, the token at which their running sum passes `target`.
// The last takes what rounding leaves over.
int locate(float floor, float ceiling, float target) {
  float own = measure(floor, ceiling, false), left = max(target, 0);
  of_threads[thread] = own;
  barrier();
  for (uint other = 0; other < thread; other++) left -= of_threads[other];
  barrier();
  if (largest_of_all(own > 0 && left >= 0 ? thread : 0) == thread) {
    FOR_BUNDLES if (heaviest[at] >= floor && left >= 0) FOR_QUADS {
      vec4 x = between(quad, floor, ceiling);
      UNROLL for (uint i = 0; i < 4; i++) if (x[i] > 0 && left >= 0) drawn = int(4 * quad + i), left -= x[i];
    }
  }
  barrier();
  return drawn;
}

int draw(Words record, float chance) {
  float top_p = uintBitsToFloat(record.at[FIELD_TOP_P]), min_p = uintBitsToFloat(record.at[FIELD_MIN_P]);
  int top_k = int(record.at[FIELD_TOP_K]);
  float before_min_p = top_k > 0 ? max(LIGHTEST, threshold(top_k, true)) : LIGHTEST;
  float floor = max(before_min_p, min_p), ceiling = 1, target = chance * sum_from(floor);
  if (top_p < 1 || (min_p > 0 && top_k > 0)) {  // the draw goes by rank, and not by token
    float needed = max(top_p * sum_from(before_min_p), 1), last = threshold(needed, false);
    if (last >= floor) {  // top-p cuts before min-p does, perhaps among equal weights
      float above = sum_above(last), equals = trunc((needed - above) / last * (1 - exp2(-22))) + 1;
      floor = last, target = chance * min(above + equals * last, sum_from(last));
    }
    floor = ceiling = max(threshold(max(target, 1), false), floor);
    target -= sum_above(floor);
  }
  return locate(floor, ceiling, target);
}

void list_likeliest(SharedInts words, Ranked best, int token) {
  vec4 total = vec4(0);
  for (uint quad = thread; 4 * quad < limit; quad += THREADS) total += exp(quad_of(raw, quad) - best.logit);
  float top = best.logit, log_total = log(sum_of_all(dot(total, vec4(1))));
  if (thread == 0) words.at[1] = floatBitsToInt(Floats(raw).at[token] - top - log_total);
  for (uint at = 2; at < CALLED(WORDS); at += 2) {
    if (at > 2 && best.token >= 0) best = best_after(raw, best);
    if (thread == 0) words.at[at] = best.token, words.at[at + 1] = floatBitsToInt(best.logit - top - log_total);
  }
}

void main() {
  uint row = push.first + group.x;
  if (row >= row_count()) return;
  if (gives_logits()) {
    for (uint i = thread; i < VOCAB; i += THREADS) OwnFloats(control.results + 4ul * row * VOCAB).at[i] = Floats(raw).at[i];
    return;
  }
  Ranked best = best_after(raw, Ranked(0, NO_TOKEN)), chosen = best;
  uint number = in_rounds() ? 0 : row, step = control.given + (in_rounds() ? row : 0);
  bool is_wanted = !(in_rounds() && is_drafting()) && step < CALLED(STEPS), has_record = CALLED(RECORD_WORDS) > 0;
  if (is_wanted && best.token >= 0) {
    Words record = Words(control.records + 4ul * number * CALLED(RECORD_WORDS));
    bool adjusted = CALLED(MASK_WORDS) > 0 || has_record && (record.at[FIELD_HISTORY] | record.at[FIELD_BIASES]) != 0;
    if (adjusted) adjust(record, has_record, number, step), chosen = best_after(weights, Ranked(0, NO_TOKEN));
    float temperature = has_record ? uintBitsToFloat(record.at[FIELD_TEMPERATURE]) : 0;
    if (chosen.token >= 0 && temperature >= COLDEST) {
      if (thread == 0) drawn = chosen.token;
      weigh(adjusted ? weights : raw, chosen.logit, temperature);
      chosen.token = draw(record, uintBitsToFloat(record.at[FIELDS + step]));
    }
    if (chosen.token >= 0 && CALLED(WORDS) > 1) list_likeliest(token_words(step, number), best, chosen.token);
  }
  if (thread == 0) SharedInts(winners).at[row] = chosen.token;
  if (is_wanted && thread < (chosen.token < 0 ? CALLED(WORDS) : 1)) token_words(step, number).at[thread] = chosen.token;
}
