// Matrix loads, stores and multiplies of one warp.
#include "fragments.h"

Type const& matrix_type(Op& op) {
  Type const& type = op.type();
  if (!type.format || type.elements() > 1 || (type.size > 2 && type.name != "f32")) {
    unsupported("only f16, bf16 and 8-bit float matrices are modelled");
  }
  return type;
}

// Calls `set(g, k, value)` for a register's elements, where k counts within its 16 bytes of a row.
template <class Set>
static void each_element(Plane const& plane, Type const& type, Set set) {
  float const* values = type.format->values.data();
  auto const each = [&]<class Code>(Code) {
    constexpr int kRow = 16 / sizeof(Code);
    Code codes[8][kRow];
    memcpy(codes, &plane, sizeof codes);
    for (int g = 0; g < 8; ++g) {
#pragma GCC unroll 16
      for (int k = 0; k < kRow; ++k) set(g, k, values[codes[g][k]]);
    }
  };
  type.size == 2 ? each(u16()) : each(u8());
}

void read_left(Warp const& w, std::vector<Slot> const& slots, Type const& type, LeftMatrix& left) {
  for (size_t i = 0; i < slots.size(); ++i) {
    int const first_row = i % 2 * 8, first_k = i / 2 * 16 / type.size;
    each_element(w.registers[slots[i]], type,
                 [&](int g, int k, float value) { left.set(first_row + g, first_k + k, value); });
  }
}

void multiply_add(LeftMatrix const& left, RightMatrix const& right, int depth, Plane* sums) {
  using Floats = float __attribute__((vector_size(32), may_alias));  // two rows' lanes
  for (int h = 0; h < 2; ++h) {
    Floats total[2][4] = {};
    for (int k = 0; k < depth; ++k) {
      Floats const* a = reinterpret_cast<Floats const*>(left.at[k][8 * h]);
#pragma GCC unroll 2
      for (int e = 0; e < 2; ++e) {
        float const* b = right.at[k][e];
        Floats const column{b[0], b[1], b[2], b[3], b[0], b[1], b[2], b[3]};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) total[e][i] += a[i] * column;
      }
    }
    Floats* planes = reinterpret_cast<Floats*>(sums + 2 * h);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) planes[i] += total[i / 4][i % 4];
  }
}

void unpack_halves(Type const& type, Plane const& packed, Plane* pair) {
  for (int i = 0; i < 2 * kLanes; ++i) {
    float const value = type.format->decode(packed[i / 2] >> i % 2 * 16);
    pair[i % 2][i / 2] = std::bit_cast<u32>(value);
  }
}

Plane pack_halves(Type const& type, Plane const* pair) {
  Plane packed{};
  for (int i = 0; i < 2 * kLanes; ++i) {
    packed[i / 2] |= type.format->encode(std::bit_cast<float>(pair[i % 2][i / 2])) << i % 2 * 16;
  }
  return packed;
}

// The tensor cores ignore an operand's low 13 bits, and round the sum toward zero. Both matter to
// float32 kernels, so unlike the other products this one models them.
static void multiply_tf32(Plane const* a, Plane const* b, Plane* sums) {
  auto const read = [](u32 word) -> double { return std::bit_cast<float>(word & ~0x1fffu); };
  double left[16][8], right[8][8];  // [row][k] and [k][column]
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) left[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = read(a[i][lane]);
    for (int i = 0; i < 2; ++i) right[lane % 4 + i * 4][lane / 4] = read(b[i][lane]);
  }
  for (int row = 0; row < 16; ++row) {
    double total[8] = {};
    for (int k = 0; k < 8; ++k) {
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column) total[column] += left[row][k] * right[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      Plane& plane = sums[row / 8 * 2 + column % 2];
      int const lane = row % 8 * 4 + column / 2;
      u64 const exact = std::bit_cast<u64>(total[column] + std::bit_cast<float>(plane[lane]));
      plane[lane] = std::bit_cast<u32>(float(std::bit_cast<double>(exact >> 29 << 29)));
    }
  }
}

static auto decode_tf32(Op& op, int depth) {
  for (Text name : {"f32", "tf32", "tf32", "f32"}) {
    if (op.type().name != name) unsupported("expected the types f32.tf32.tf32.f32");
  }
  auto const d = op.targets(kU32), a = op.sources(kU32), b = op.sources(kU32), c = op.sources(kU32);
  if (depth != 8 || a.size() != 4 || b.size() != 2 || c.size() != 4 || d.size() != 4) {
    unsupported("the operands do not match the shape");
  }
  op.converge();
  return [=](Warp& w) {
    Plane left[4], right[2], sums[4];
    for (int i = 0; i < 4; ++i) left[i] = w.registers[a[i]], sums[i] = w.registers[c[i]];
    for (int i = 0; i < 2; ++i) right[i] = w.registers[b[i]];
    multiply_tf32(left, right, sums);
    for (int i = 0; i < 4; ++i) w.write(d[i], sums[i]);
  };
}

INSTRUCTION(multiply, "mma") {
  int const depth = *literal(op.require("m16n8k8|m16n8k16|m16n8k32").substr(6), kU32);
  op.require("row");
  op.require("col");
  if (op.result.statement->opcode.find(".tf32") != Text::npos) return decode_tf32(op, depth);
  Type const &d_type = matrix_type(op), &a_type = matrix_type(op);
  Type const &b_type = matrix_type(op), &c_type = matrix_type(op);
  auto const d = op.targets(kU32), a = op.sources(kU32), b = op.sources(kU32), c = op.sources(kU32);
  if (a_type.size > 2 || int(a.size()) * 8 != depth * a_type.size || a.size() != 2 * b.size() ||
      int(c.size()) != c_type.size || int(d.size()) != d_type.size) {
    unsupported("the operands do not match the shape");
  }
  op.converge();
  return [=](Warp& w) {
    LeftMatrix left;
    RightMatrix right;
    read_left(w, a, a_type, left);
    for (size_t i = 0; i < b.size(); ++i) {
      int const first_k = i * 16 / b_type.size;
      each_element(w.registers[b[i]], b_type,
                   [&](int g, int k, float value) { right.set(first_k + k, g, value); });
    }
    Plane sums[4];
    for (size_t i = 0; i < c.size(); ++i) {
      if (c_type.size == 4) sums[i] = w.registers[c[i]];
      else unpack_halves(c_type, w.registers[c[i]], sums + 2 * i);
    }
    multiply_add(left, right, depth, sums);
    for (size_t i = 0; i < d.size(); ++i) {
      w.write(d[i], d_type.size == 4 ? sums[i] : pack_halves(d_type, sums + 2 * i));
    }
  };
}

// A plane is an 8 x 8 matrix of 16-bit elements, row by row.
static Plane transposed(Plane const& plane) {
  u16 from[8][8], to[8][8];
  memcpy(from, &plane, sizeof from);
  for (int row = 0; row < 8; ++row) {
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) to[row][column] = from[column][row];
  }
  return std::bit_cast<Plane>(to);
}

// Decodes what ldmatrix, stmatrix and movmatrix share. Returns whether it transposes.
static bool matrix_move(Op& op) {
  op.require("m8n8");
  op.require("b16");
  op.option("x1|x2|x4");
  op.converge();
  return op.flag("trans");
}

static Lanes row_lanes(std::vector<Slot> const& matrices) {
  if (matrices.empty() || matrices.size() > 4) unsupported("this number of matrices");
  return kAllLanes >> (kLanes - 8 * matrices.size());
}

INSTRUCTION(load_matrix, "ldmatrix") {
  bool const transposes = matrix_move(op);
  std::vector<Slot> const targets = op.targets(kU32);
  Address const address = op.address(op.space());
  return [=, lanes = row_lanes(targets)](Warp& w) {
    auto const rows = w.locate(address, lanes, 16, false);
    for (size_t i = 0; i < targets.size(); ++i) {
      Plane matrix;
      for (int row = 0; row < 8; ++row) memcpy(&matrix[4 * row], rows[8 * i + row], 16);
      w.write(targets[i], transposes ? transposed(matrix) : matrix);
    }
  };
}

INSTRUCTION(store_matrix, "stmatrix") {
  bool const transposes = matrix_move(op);
  Address const address = op.address(op.space());
  std::vector<Slot> const sources = op.sources(kU32);
  return [=, lanes = row_lanes(sources)](Warp& w) {
    auto const rows = w.locate(address, lanes, 16, true);
    for (size_t i = 0; i < sources.size(); ++i) {
      Plane matrix = transposes ? transposed(w.registers[sources[i]]) : w.registers[sources[i]];
      for (int row = 0; row < 8; ++row) memcpy(rows[8 * i + row], &matrix[4 * row], 16);
    }
  };
}

INSTRUCTION(move_matrix, "movmatrix") {
  if (!matrix_move(op)) unsupported("expected a modifier like trans");
  Slot const target = op.target(kU32), source = op.source(kU32);
  return [=](Warp& w) { w.write(target, transposed(w.registers[source])); };
}
