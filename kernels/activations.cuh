// Darknet's activations. ACTIVATION names one. Slopes are taken from the output, and NaN stays NaN.
#pragma once

enum class Activation {
  linear,
  relu,
  leaky,
  relie,
  ramp,
  logistic,
  loggy,
  tanh,
  elu,
  selu,
  hardtan,
  lhtan,
  plse,
  stair
};

constexpr float SELU_SCALE = 1.0507f, SELU_FLOOR = SELU_SCALE * 1.6732f;

__device__ inline float activate(float z) {
  switch (Activation::ACTIVATION) {
    case Activation::relu:
      return z < 0 ? 0 : z;
    case Activation::leaky:
      return z > 0 ? z : 0.1f * z;
    case Activation::relie:
      return z > 0 ? z : 0.01f * z;
    case Activation::ramp:
      return max(z, 0.0f) + 0.1f * z;
    case Activation::logistic:
      return 1 / (1 + expf(-z));
    case Activation::loggy:
      return tanhf(z / 2);
    case Activation::tanh:
      return tanhf(z);
    case Activation::elu:
      return z >= 0 ? z : expm1f(z);
    case Activation::selu:
      return z >= 0 ? SELU_SCALE * z : SELU_FLOOR * expm1f(z);
    case Activation::hardtan:
      return z < -1 ? -1 : z > 1 ? 1 : z;
    case Activation::lhtan:
      return z < 0 ? 0.001f * z : z > 1 ? 0.001f * (z - 1) + 1 : z;
    case Activation::plse:
      return z < -4 ? 0.01f * (z + 4) : z > 4 ? 0.01f * (z - 4) + 1 : z / 8 + 0.5f;
    case Activation::stair:
      return floorf(z / 2) + (floorf(z) == 2 * floorf(z / 2) ? 0 : z - floorf(z));
    default:
      return z;
  }
}

__device__ inline float slope(float y) {
  switch (Activation::ACTIVATION) {
    case Activation::relu:
      return y > 0;
    case Activation::leaky:
      return y > 0 ? 1 : 0.1f;
    case Activation::relie:
      return y > 0 ? 1 : 0.01f;
    case Activation::ramp:
      return y > 0 ? 1.1f : 0.1f;
    case Activation::logistic:
      return y * (1 - y);
    case Activation::loggy:
      return (1 - y * y) / 2;
    case Activation::tanh:
      return 1 - y * y;
    case Activation::elu:
      return y >= 0 ? 1 : y + 1;
    case Activation::selu:
      return y >= 0 ? SELU_SCALE : y + SELU_FLOOR;
    case Activation::hardtan:
      return fabsf(y) < 1;
    case Activation::lhtan:
      return 0 < y && y < 1 ? 1 : 0.001f;
    case Activation::plse:
      return 0 <= y && y <= 1 ? 0.125f : 0.01f;
    case Activation::stair:
      return y != floorf(y);
    default:
      return 1;
  }
}
