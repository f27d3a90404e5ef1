#include "core/template.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/reader.h"

namespace aot {
namespace {

using Integer = __int128;

constexpr Integer kFirstInexact = Integer{1} << 53, kFirstTooLarge = Integer{1} << 126;

static_assert(sizeof(Register) == 32 && sizeof(Instruction) == 8 && sizeof(Field) == 8);

size_t bytes_of(char format) { return format == 'H' ? 2 : format == 'q' || format == 'Q' ? 8 : 4; }

Integer magnitude(Integer value) { return value < 0 ? -value : value; }

bool set_integer(Register& target, Integer value) {
  if (value <= -kFirstTooLarge || value >= kFirstTooLarge) return false;
  target.integer = value;
  target.real = magnitude(value) < kFirstInexact ? static_cast<int64_t>(value) : std::nan("");
  return true;
}

bool set_real(Register& target, double value) { return !std::isnan(target.real = value); }

bool set_whole(Register& target, double value) {
  return std::abs(value) < 0x1p53 && set_integer(target, static_cast<int64_t>(value));
}

template <typename T>
bool holds(Opcode guard, T a, T b) {
  if (guard == Opcode::kUnequal) return a < b || a > b;
  return guard == Opcode::kLess ? a < b : guard == Opcode::kAtMost ? a <= b : a == b;
}

bool compute(Opcode opcode, Integer a, Integer b, Register& target) {
  // C++ rounds a quotient towards zero, and Python rounds it down.
  auto quotient = [&] { return a / b - ((a < 0) != (b < 0) && a % b != 0); };
  auto multiply = [&](Integer factor) {
    Integer product;
    return !__builtin_mul_overflow(a, factor, &product) && set_integer(target, product);
  };
  const bool is_shift = b >= 0 && b < 126;
  switch (opcode) {
    case Opcode::kAdd: return set_integer(target, a + b);
    case Opcode::kSubtract: return set_integer(target, a - b);
    case Opcode::kMultiply: return multiply(b);
    case Opcode::kAbsolute: return set_integer(target, magnitude(a));
    case Opcode::kFloorDivide: return b && set_integer(target, quotient());
    case Opcode::kModulo: return b && set_integer(target, a - quotient() * b);
    case Opcode::kShiftLeft: return is_shift && multiply(Integer{1} << b);
    case Opcode::kShiftRight: return is_shift && set_integer(target, a >> b);
    case Opcode::kAnd: return set_integer(target, a & b);
    case Opcode::kOr: return set_integer(target, a | b);
    case Opcode::kXor: return set_integer(target, a ^ b);
    case Opcode::kBitLength: {
      int bits = 0;
      while (magnitude(a) >> bits) ++bits;
      return set_integer(target, bits);
    }
    default: return false;
  }
}

bool compute(Opcode opcode, double a, double b, Register& target) {
  switch (opcode) {
    case Opcode::kAdd: return set_real(target, a + b);
    case Opcode::kSubtract: return set_real(target, a - b);
    case Opcode::kMultiply: return set_real(target, a * b);
    case Opcode::kAbsolute: return set_real(target, std::abs(a));
    case Opcode::kDivide: return b != 0 && set_real(target, a / b);
    case Opcode::kFloor: return set_whole(target, std::floor(a));
    case Opcode::kCeiling: return set_whole(target, std::ceil(a));
    case Opcode::kTruncate: return set_whole(target, std::trunc(a));
    default: return false;
  }
}

template <typename T, typename Value>
bool store(char* place, Value value) {
  using Limits = std::numeric_limits<T>;
  if (!(value >= Limits::lowest() && value <= Limits::max())) return false;
  T converted = static_cast<T>(value);
  std::memcpy(place, &converted, sizeof converted);
  return true;
}

}  // namespace

Template::Template(std::string_view encoded) {
  Reader reader(encoded);
  auto header = reader.one<TemplateHeader>();
  size_count_ = header.sizes;
  registers_ = reader.many<Register>(header.registers);
  instructions_ = reader.many<Instruction>(header.instructions);
  fields_ = reader.many<Field>(header.fields);
  outputs_ = reader.many<uint16_t>(header.outputs);
  plan_ = reader.rest();
  for (const auto& [opcode, reads_integers, target, left, right] : instructions_) {
    uint32_t lefts = opcode <= Opcode::kSameSize ? header.sizes : header.registers;
    require(left < lefts && std::max(target, right) < header.registers, "has a wrong instruction");
  }
  for (const Field& field : fields_) {
    bool is_inside = field.offset + bytes_of(field.format) <= plan_.size();
    require(is_inside && field.source < header.registers, "has a wrong field");
  }
  for (uint16_t output : outputs_) require(output < header.registers, "has a wrong output");
}

bool Template::replay(const std::vector<int64_t>& sizes) {
  require(sizes.size() == size_count_, "is for another number of sizes");
  for (const Instruction& instruction : instructions_) {
    if (!execute(instruction, sizes.data())) return false;
  }
  auto is_exact = [&](uint16_t output) { return !std::isnan(registers_[output].real); };
  return std::all_of(outputs_.begin(), outputs_.end(), is_exact) &&
         std::all_of(fields_.begin(), fields_.end(), [&](const Field& f) { return write(f); });
}

bool Template::execute(const Instruction& instruction, const int64_t* sizes) {
  const auto [opcode, reads_integers, target, left, right] = instruction;
  if (opcode == Opcode::kInput) return set_integer(registers_[target], sizes[left]);
  if (opcode == Opcode::kSameSize) return sizes[left] == registers_[right].integer;
  const Register &a = registers_[left], &b = registers_[right];
  if (opcode <= Opcode::kAtMost) {
    return reads_integers ? holds(opcode, a.integer, b.integer) : holds(opcode, a.real, b.real);
  }
  return reads_integers ? compute(opcode, a.integer, b.integer, registers_[target])
                        : compute(opcode, a.real, b.real, registers_[target]);
}

bool Template::write(const Field& field) {
  char* place = plan_.data() + field.offset;
  const auto& [integer, real] = registers_[field.source];
  switch (field.format) {
    case 'H': return store<uint16_t>(place, integer);
    case 'i': return store<int32_t>(place, integer);
    case 'I': return store<uint32_t>(place, integer);
    case 'q': return store<int64_t>(place, integer);
    case 'Q': return store<uint64_t>(place, integer);
    case 'f': return store<float>(place, real);
    default: return false;
  }
}

}  // namespace aot
