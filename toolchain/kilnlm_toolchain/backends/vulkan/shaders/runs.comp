// The ops that sum over runs of SIZE elements, such as norms. A workgroup takes one run of a row.

float value(uint row, uint i) {
#if defined OP_INJECT
  float added = get(x, row, i % X_WIDTH);
#ifdef HAS_BY
  added *= SCALE * sigmoid(get(by, row, group.y));
#endif
#ifdef HAS_RESIDUAL
  added += get(residual, row, i);
#endif
  return added;
#elif defined OP_MATCH
  return get(x, row, i) * get(by, row, i);
#elif defined OP_DELTARULE
  return get(y, row, i);
#elif defined OP_SCAN
  return get(y, row, i) * silu(get(gates, row, i));
#else
  return get(x, row, control.skip * IN_TAIL * x.stride + i);
#endif
}

void main() {
  uint row = group.x, start = group.y * SIZE, end = start + SIZE;
  if (row >= row_count()) return;
  float mean = 0, factor = 1;
#if defined OP_MATCH || defined HAS_BIAS
  for (uint i = start + thread; i < end; i += THREADS) mean += value(row, i);
  mean = sum_of_all(mean) / SIZE;
#endif
#ifdef OP_MATCH
  float product = mean * sqrt(float(SIZE));
  if (thread == 0) put(y, row, group.y, sign(product) * sqrt(max(abs(product), MATCH_FLOOR)));
#else
#ifdef HAS_NORM
  float squares = 0;
  for (uint i = start + thread; i < end; i += THREADS) {
    float centred = value(row, i) - mean;
    squares += centred * centred;
  }
  factor = rms_factor(sum_of_all(squares), SIZE, NORM_EPSILON);
#endif
  for (uint i = start + thread; i < end; i += THREADS) {
    float plain = value(row, i), result = (plain - mean) * factor;
#ifdef HAS_NORM
    result *= norm_weight.at[i % NORM_WEIGHT_COLUMNS];
#endif
#if defined OP_INJECT
    put(outs0, row, i, plain);
#ifdef HAS_NORM
    put(outs1, row, i, result);
#endif
#elif defined OP_REPORT
    OwnFloats(control.results + uint64_t(row) * (4 * SIZE)).at[i] = result;
#elif defined OP_ASK
    SharedInts(mailbox).at[TOKENS_AT / 4 + row * SIZE + i] = int(result);
#else
#ifdef OP_DELTARULE
    result *= GATE(get(gates, row, i));
#endif
#ifdef HAS_BIAS
    result += bias.at[i];
#endif
#ifdef HAS_RESIDUAL
    result += get(residual, row, i);
#endif
#ifdef HAS_SCALE
    result *= scale.at[0];
#endif
    put(y, row, i, result);
#endif
  }
#endif
}
