// The parts of a network's training step that are not layers with windows: choosing the batch,
// dropout, the loss and the update. A thread has one value or four, and in the loss a warp has a
// row.
//
// A graph holds several steps; `number` says which of them a launch belongs to.
#include "optimizers.cuh"

constexpr int THREADS = 256;

// All that changes between replays of a graph.
struct State {
  const float* images;
  const void* targets;
  const int* order;      // of the rows, this epoch
  const float* factors;  // of the schedule, for each batch of the epoch
  int64 step;            // updates made
  int batch, batch_size;
  unsigned noise_key;
  Optimizer optimizer;

  __device__ int64 row(int number, int place) const {
    return order[(batch + number) * batch_size + place];
  }
};

__device__ inline unsigned thread_index() { return blockIdx.x * THREADS + threadIdx.x; }

extern "C" __global__ void take_batch(const State* state, int number, unsigned count, unsigned size,
                                      float* x) {
  const unsigned i = thread_index();
  if (i < count) x[i] = state->images[state->row(number, i / size) * size + i % size];
}

// The same mask serves the values going forward and their gradients going back.
extern "C" __global__ void dropout(const State* state, int number, unsigned count, unsigned size,
                                   unsigned stage, unsigned threshold, float scale, const float* x,
                                   float* y) {
  const unsigned i = thread_index();
  if (i >= count) return;
  const unsigned row_key = mix(state->noise_key + state->row(number, i / size));
  y[i] = mix(row_key + (i % size + (stage << 24)) * 0x9e3779b9) >= threshold ? x[i] * scale : 0;
}

// Combines term(i) over a row, which the warp shares.
template <typename Combine, typename Term>
__device__ inline float over_row(int size, float start, Combine combine, Term term) {
  for (int i = lane_id(); i < size; i += 32) start = combine(start, term(i));
  return warp_reduce(start, combine);
}

struct LogSoftmax {
  float top, total;

  __device__ LogSoftmax(const float* y, int size) {
    top = over_row(size, -infinity(), Larger(), [&](int i) { return y[i]; });
    total = logf(over_row(size, 0, Add(), [&](int i) { return expf(y[i] - top); }));
  }
  __device__ float of(float logit) const { return logit - top - total; }
};

__device__ inline int warp_index() { return blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

// Writes the gradient, and adds each row's loss to that of its place in the batch.
extern "C" __global__ void loss(const State* state, int number, int rows, int size, int classifies,
                                const float* y, float* dy, double* losses) {
  const int place = warp_index();
  if (place >= rows) return;
  const int64 row = state->row(number, place);
  y += place * size, dy += place * size;
  float row_loss;
  if (classifies) {
    const int truth = static_cast<const int*>(state->targets)[row];
    const LogSoftmax logs(y, size);
    for (int i = lane_id(); i < size; i += 32) dy[i] = expf(logs.of(y[i])) - (i == truth);
    row_loss = -logs.of(y[truth]);
  } else {
    const float* const truth = static_cast<const float*>(state->targets) + row * size;
    row_loss = over_row(size, 0, Add(), [&](int i) {
      const float error = dy[i] = y[i] - truth[i];
      return error * error / 2;
    });
  }
  if (lane_id() == 0) losses[place] += row_loss;
}

// Copies the last layer's values, or their softmax, and notes if any of that is not finite.
extern "C" __global__ void finish_outputs(int rows, int size, int probabilities, const float* y,
                                          float* result, int* flawed) {
  if (warp_index() >= rows) return;
  y += warp_index() * size, result += warp_index() * size;
  const LogSoftmax logs(y, size);
  for (int i = lane_id(); i < size; i += 32) {
    const float value = result[i] = probabilities ? expf(logs.of(y[i])) : y[i];
    if (!isfinite(value)) *flawed = 1;
  }
}

extern "C" __global__ void find_non_finite(const float* values, long long count, int* flawed) {
  const int64 i = int64(blockIdx.x) * THREADS + threadIdx.x;
  if (i < count && !isfinite(values[i])) *flawed = 1;
}

// Updates `count` parameters, of which the first `weights` decay. Each block adds its share of the
// regularisation term, once for each row, to a total of its own.
extern "C" __global__ void update(const State* state, int number, int rows, long long count,
                                  long long weights, const float* gradients, float* parameters,
                                  long long slot_stride, double* penalties) {
  Update rule(state->optimizer, state->step + number + 1);
  const float factor = state->factors[state->batch + number], per_row = 1.0f / rows;
  for (int64 i = 4 * thread_index(); i < count; i += 4 * THREADS * gridDim.x) {
    auto four = Parameters<4>::load(parameters + i, slot_stride);
    Four gradient = *reinterpret_cast<const Four*>(gradients + i);
    const Four before = four.weights;
    UNROLL for (int j = 0; j < 4; ++j) gradient.at[j] *= per_row;
    rule.apply(four, gradient, i < weights);
    UNROLL for (int j = 0; j < 4 && factor != 1; ++j)
      four.weights.at[j] = before.at[j] + factor * (four.weights.at[j] - before.at[j]);
    four.store(parameters + i, slot_stride);
  }
  const float penalty = block_reduce(rule.penalty(), Add());
  if (threadIdx.x == 0) penalties[blockIdx.x] += double(penalty) * rows;
}

extern "C" __global__ void end_graph(State* state, int steps) {
  state->step += steps, state->batch += steps;
}
