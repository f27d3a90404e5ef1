// From products to scores: the scales, softcap, ALiBi and the bias.
#pragma once

#include "bias.cuh"
#include "formats.cuh"
#include "mask.cuh"

namespace aot {

struct Scales {
  float score, output;
};

CUTE_DEVICE Scales read_scales(Parameters const& p, Work const& work) {
  auto const entry = [&](char const* array, int64_t batch_stride, int64_t head_stride) {
    int64_t const index = work.sequence.batch * batch_stride + work.kv_head * head_stride;
    return array ? read<float>(array, index) : 1.f;
  };
  Scales scales{p.scale * p.q_scale * p.k_scale, p.v_scale};
  if (kHasDropout) scales.output *= p.keep_scale;
  if (work.sequence.query_length && (p.q_scales || p.k_scales || p.v_scales)) {
    scales.score *= entry(p.q_scales, p.q_scales_batch_stride, p.q_scales_head_stride) *
                    entry(p.k_scales, p.k_scales_batch_stride, p.k_scales_head_stride);
    scales.output *= entry(p.v_scales, p.v_scales_batch_stride, p.v_scales_head_stride);
  }
  return scales;
}

// Whether products go through `modify_scores`. Otherwise the softmax applies the scale for free,
// which is right only for a positive one.
CUTE_DEVICE bool has_modifiers(Parameters const& p, float scale) {
  return p.softcap != 0 || p.alibi_slopes || p.bias_bytes || !(scale > 0);
}

CUTE_DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int Rows, int Columns>
CUTE_DEVICE void add_alibi(Fragment<Rows, Columns>& scores, Parameters const& p, Work const& work,
                           int first_key) {
  Thread const thread;
  CUTE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Row const own = work.row(p, thread.warp * 8 * Rows + warp_row(thread, row));
    int64_t const index =
        work.sequence.batch * p.alibi_slopes_batch_stride + own.head * p.alibi_slopes_head_stride;
    float const slope = read_any_float(p.alibi_slopes, index, p.alibi_slopes_dtype);
    float const distance =
        position(p, work.sequence, own.token) - first_key - first_key_of_run(thread, 0);
    CUTE_UNROLL
    for (int column = 0; column < Columns; ++column) {
      float const away = fabsf(distance - (column / 8 * 32 + column % 8));
      scores[row][column] = fmaf(-slope, away, scores[row][column]);
    }
  }
}

// Leaves the scores in natural units: the most negative finite bias would overflow in log2 units.
template <class Format, int Rows, int Columns>
CUTE_DEVICE void modify_scores(Fragment<Rows, Columns>& scores, Parameters const& p,
                               Work const& work, float scale, int first_key) {
  float const cap = fminf(p.softcap, 0x1p64f);  // dividing by a greater one could underflow
  float const factor = cap != 0 ? __fdividef(scale, cap) : scale;
  CUTE_UNROLL
  for (auto& row : scores) {
    CUTE_UNROLL
    for (float& score : row) score *= factor;
  }
  if (cap != 0) {
    CUTE_UNROLL
    for (auto& row : scores) {
      CUTE_UNROLL
      for (float& score : row) score = cap * tanh_approx(score);
    }
  }
  if (p.alibi_slopes) add_alibi(scores, p, work, first_key);
  if (p.bias_bytes) add_bias<Format>(scores, p, work, first_key);
}

}  // namespace aot
