// The inner loops. paths.cc includes this once for each instruction set, after it has defined CTPAD_TARGET, kName,
// Vector, splat, multiply_add, and kRegisters.

constexpr int kVector = sizeof(Vector) / sizeof(float);
// A tile keeps three quarters of the registers full of sums.
constexpr int kSums = kRegisters * 3 / 4;
constexpr int kStripRows = kRegisters == 16 ? 6 : 8;
constexpr int kPatchVectors = kSums / kPatch;

CTPAD_TARGET inline Vector load(const float* source) {
  Vector value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

CTPAD_TARGET inline void store(float* target, Vector value) { __builtin_memcpy(target, &value, sizeof value); }

// Adds one step's products to the phases from First to Last.
template <int First, int Last, int Sides, int Rows, int Vectors>
CTPAD_TARGET CTPAD_INLINE void add_step(const Strip& s, const Step& step, int first,
                                        Vector (&sum)[Sides][Rows][Vectors]) {
  const ptrdiff_t plane = s.plane, width = s.width, tap_size = s.in_channels * width;
  const ptrdiff_t* const starts = s.vectors + first / kVector;
  const float* input = s.input + starts[0] + step.input;
  const float* weights = s.weights + step.tap[First] * tap_size;
  const ptrdiff_t to_last = (step.tap[Last] - step.tap[First]) * tap_size;
  const float* const end = weights + tap_size;
  do {
    Vector inputs[Vectors];
    CTPAD_UNROLL for (int v = 0; v < Vectors; ++v) inputs[v] = load(input + (starts[v] - starts[0]));
    CTPAD_UNROLL for (int side = First; side <= Last; ++side) {
      CTPAD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vector weight = splat(weights[r + (side == First ? 0 : to_last)]);
        Vector(&row)[Vectors] = sum[side][r];
        CTPAD_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = multiply_add(inputs[v], weight, row[v]);
      }
    }
    input += plane;
  } while ((weights += width) != end);
}

template <int Sides, int Rows, int Vectors>
CTPAD_TARGET CTPAD_INLINE void strip_tile(const Strip& s, int first, StripSums* sums) {
  Vector sum[Sides][Rows][Vectors];
  CTPAD_UNROLL for (int i = 0; i < Sides * Rows * Vectors; ++i) {
    sum[i / Vectors / Rows][i / Vectors % Rows][i % Vectors] = splat(s.bias[i / Vectors % Rows]);
  }
  for (const Step* step = s.steps; step != s.steps_end; ++step) {
    if (Sides == 1 || step->tap[1] < 0) {
      add_step<0, 0>(s, *step, first, sum);
    } else if (step->tap[0] < 0) {
      add_step<Sides - 1, Sides - 1>(s, *step, first, sum);
    } else {
      add_step<0, Sides - 1>(s, *step, first, sum);
    }
  }
  const Vector nan = splat(same_bits<float>(kNanBits));
  CTPAD_UNROLL for (int i = 0; i < Sides * Rows * Vectors; ++i) {
    const int side = i / Vectors / Rows, r = i / Vectors % Rows, v = i % Vectors;
    store(&sums[side][r][first + v * kVector], sum[side][r][v] == sum[side][r][v] ? sum[side][r][v] : nan);
  }
}

// Fewer rows take wider tiles, to keep enough independent sums in flight.
constexpr int tile_vectors(int rows) {
  const int most = (kRegisters - 1) / (rows + 1);  // the inputs and one weight need registers too
  const int wanted = rows < 4 ? 6 : rows < 6 ? 4 : 3;
  return most >= wanted ? wanted : most == 5 ? 4 : most;
}

template <int Sides, int Rows, int Vectors = tile_vectors(Sides * Rows)>
CTPAD_TARGET void strip_tiles(const Strip& s, StripSums* sums, int first = 0) {
  for (; s.count - first > (Vectors - 1) * kVector; first += Vectors * kVector) {
    strip_tile<Sides, Rows, Vectors>(s, first, sums);
  }
  if constexpr (Vectors > 1) strip_tiles<Sides, Rows, (Vectors + 1) / 2>(s, sums, first);
}

template <int Sides, int Rows>
void strip(const Strip& s, StripSums* sums) {
  if (s.rows == Rows) return strip_tiles<Sides, Rows>(s, sums);
  if constexpr (Rows > 1) strip<Sides, Rows - 1>(s, sums);
}

CTPAD_TARGET void interleave(const float* even, const float* odd, float* __restrict__ target, ptrdiff_t pairs) {
  for (ptrdiff_t i = 0; i < pairs; ++i) target[2 * i] = even[i], target[2 * i + 1] = odd[i];
}

template <int Count>
CTPAD_TARGET void patch_tile(const Patch& p, float* sums) {
  constexpr int kWidth = kPatchVectors * kVector;
  Vector sum[Count][kPatchVectors];
  const float* inputs[Count];
  CTPAD_UNROLL for (int i = 0; i < Count; ++i) {
    inputs[i] = p.input + p.positions[i];
    CTPAD_UNROLL for (int v = 0; v < kPatchVectors; ++v) sum[i][v] = load(sums + i * kWidth + v * kVector);
  }
  const ptrdiff_t plane = p.plane, ahead = p.upcoming - p.weights;
  const float *weights = p.weights, *const end = weights + p.in_channels * kWidth;
  ptrdiff_t channel = 0;
  do {
    Vector factors[kPatchVectors];
    CTPAD_UNROLL for (int v = 0; v < kPatchVectors; ++v) factors[v] = load(weights + v * kVector);
    CTPAD_UNROLL for (int line = 0; line < kWidth; line += 16) __builtin_prefetch(weights + ahead + line, 0, 2);
    CTPAD_UNROLL for (int i = 0; i < Count; ++i) {
      const Vector input = splat(inputs[i][channel]);
      CTPAD_UNROLL for (int v = 0; v < kPatchVectors; ++v) sum[i][v] = multiply_add(input, factors[v], sum[i][v]);
    }
    channel += plane;
  } while ((weights += kWidth) != end);
  CTPAD_UNROLL for (int i = 0; i < Count; ++i) {
    CTPAD_UNROLL for (int v = 0; v < kPatchVectors; ++v) store(sums + i * kWidth + v * kVector, sum[i][v]);
  }
}

template <int Count>
void patch(const Patch& p, float* sums) {
  if (p.count == Count) return patch_tile<Count>(p, sums);
  if constexpr (Count > 1) patch<Count - 1>(p, sums);
}

constexpr Path kPath{
    kName,      kVector,      kStripRows, kPatchVectors * kVector, strip<1, kStripRows>, strip<2, kFewRows>,
    interleave, patch<kPatch>};

#undef CTPAD_TARGET
