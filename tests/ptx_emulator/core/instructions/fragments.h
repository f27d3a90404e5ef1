// A warp's share of a matrix product, D (16 x N) += A (16 x K) B (K x N), summed in float32.
//
// In a fragment, lane 4g + t holds the t-th run of adjacent elements in rows g and g + 8.
// Plane 4j + 2h + e of an accumulator has D[g + 8h][8j + 2t + e].
#pragma once

#include "../decoder.h"

constexpr int kMaxK = 32;

struct alignas(32) LeftMatrix {
  float at[kMaxK][16][4];  // [k][row], repeated for the four lanes of the row

  void set(int row, int k, float value) {
    for (float& copy : at[k][row]) copy = value;
  }
};

// Eight columns of B.
struct alignas(16) RightMatrix {
  float at[kMaxK][2][4];  // [k][e][t]

  void set(int k, int column, float value) { at[k][column % 2][column / 2] = value; }
};

Type const& matrix_type(Op& op);

// From registers that alternate between the upper and the lower 8 rows.
void read_left(Warp const& w, std::vector<Slot> const& slots, Type const& type, LeftMatrix& left);

// Adds to the four planes of eight columns.
void multiply_add(LeftMatrix const& left, RightMatrix const& right, int depth, Plane* sums);

// An f16 accumulator packs e = 0 and 1 into one register.
void unpack_halves(Type const& type, Plane const& packed, Plane* pair);
Plane pack_halves(Type const& type, Plane const* pair);
