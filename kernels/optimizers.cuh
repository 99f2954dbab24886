// The update rules. RULE names one; its state lies behind the weights, `count` floats a slot.
#pragma once
#include "common.cuh"

enum Rule { SGD, MOMENTUM, NESTEROV, ADAGRAD, RMSPROP, ADAM };

constexpr int SLOTS = RULE == SGD ? 0 : RULE == ADAM ? 2 : 1;

// In device memory, because a graph freezes its arguments. The host works out 1 - mu and ln mu in
// float64, as float32 would lose their digits.
struct Optimizer {
  float rate, weight_decay, l1;
  float mu, mu_rest, mu_log;
  float nu, nu_rest, nu_log;
};

// N neighbouring parameters with their state.
template <int N>
struct Parameters {
  Pack<float, N> weights, state[SLOTS ? SLOTS : 1];

  __device__ static Parameters load(const float* at, int64 count) {
    Parameters loaded;
    loaded.weights = *reinterpret_cast<const Pack<float, N>*>(at);
    UNROLL for (int slot = 0; slot < SLOTS; ++slot)
      loaded.state[slot] = *reinterpret_cast<const Pack<float, N>*>(at + (slot + 1) * count);
    return loaded;
  }

  __device__ void store(float* at, int64 count) const {
    store_streaming(reinterpret_cast<Pack<float, N>*>(at), weights);
    UNROLL for (int slot = 0; slot < SLOTS; ++slot)
      store_streaming(reinterpret_cast<Pack<float, N>*>(at + (slot + 1) * count), state[slot]);
  }
};

// One thread's share of update number `step`, counted from 1.
struct Update {
  Optimizer o;
  float first_correction, second_correction;
  float squares = 0, magnitudes = 0;

  __device__ Update(const Optimizer& optimizer, int64 step) : o(optimizer) {
    if constexpr (RULE == ADAM) {
      first_correction = -1 / expm1f(step * o.mu_log);
      second_correction = -1 / expm1f(step * o.nu_log);
    }
  }

  template <int N>
  __device__ void apply(Parameters<N>& parameters, Pack<float, N> gradients, bool decays) {
    UNROLL for (int i = 0; i < N; ++i) {
      float& w = parameters.weights.at[i];
      float& v = parameters.state[0].at[i];
      float g = gradients.at[i];
      if (decays) {
        squares += w * w;
        magnitudes += fabsf(w);
        g += o.weight_decay * w + (w == 0 ? 0 : copysignf(o.l1, w));
      }
      if constexpr (RULE == SGD) {
        w -= o.rate * g;
      } else if constexpr (RULE == MOMENTUM || RULE == NESTEROV) {
        const float before = v;
        v = o.mu * v - o.rate * g;
        w += RULE == NESTEROV ? v + o.mu * (v - before) : v;
      } else if constexpr (RULE == ADAM) {
        float& u = parameters.state[SLOTS - 1].at[i];
        v = o.mu * v + o.mu_rest * g;
        u = o.nu * u + o.nu_rest * g * g;
        w -= o.rate * first_correction * v *
             fast_reciprocal(fast_sqrt(u * second_correction) + 1e-8f);
      } else {
        v = RULE == ADAGRAD ? v + g * g : o.mu * v + o.mu_rest * g * g;
        w -= o.rate * g * fast_rsqrt(max(v, 1e-9f));
      }
    }
  }

  // The regularisation term of the weights seen so far, as they were before the update.
  __device__ float penalty() const { return o.weight_decay / 2 * squares + o.l1 * magnitudes; }
};
