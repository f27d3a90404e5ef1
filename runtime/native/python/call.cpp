#include "python/call.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <new>

#include "python/arrays.h"
#include "core/failure.h"
#include "core/lru_cache.h"
#include "python/families.h"
#include "python/signature.h"

namespace aot {
namespace {

constexpr size_t kCachedPlans = 4096;  // about 2 KB each

auto& plans = *new LruCache<Prepared>(kCachedPlans);  // never destroyed: it holds Python objects
uint64_t generation = 0;  // in every key, so that a plan begun before forget_plans is never found

Ref as_tuple(PyObject* const* items, Py_ssize_t size) {
  return make_tuple(size, [&](Py_ssize_t i) { return Ref::share(items[i]); });
}

template <typename Visit>
void for_each_bit(uint64_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// Room for `kCount` objects, of which a call constructs and destroys only those that it uses.
template <typename T, size_t kCount>
class Slots {
 public:
  Slots() {}
  Slots(const Slots&) = delete;
  ~Slots() { clear(); }

  void clear() {
    for_each_bit(std::exchange(used_, 0), [&](int i) { items_[i].~T(); });
  }

  T& add(size_t i) {
    used_ |= uint64_t{1} << i;
    return *new (&items_[i]) T;
  }

  uint64_t used() const { return used_; }  // a bit for each slot
  bool has(size_t i) const { return used_ >> i & 1; }
  T& operator[](size_t i) { return items_[i]; }
  const T& operator[](size_t i) const { return items_[i]; }

 private:
  uint64_t used_ = 0;
  union {
    T items_[kCount];
  };
};

// Whether the value is a plain int from `least` to `most`. If it is, `number` receives it.
bool is_int_within(PyObject* value, long long least, long long most, long long& number) {
  if (!PyLong_CheckExact(value)) return false;
  int overflow;
  number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow && number >= least && number <= most;
}

class Call {
 public:
  Call(const Operation& operation, PyObject* const* values)
      : operation_(operation),
        array_arguments_(values),
        option_arguments_(array_arguments_ + operation_.arrays.size()),
        scalar_arguments_(option_arguments_ + operation_.options.size()),
        stream_argument_(values[operation_.values()]) {}

  Ref run() {
    if (!open_arrays()) {
      Ref grouped = group_values(operation_, array_arguments_);
      return Ref(PyObject_CallObject(hooks.run_through_xla, grouped.get()));
    }
    read_arrays();
    read_scalars();
    std::shared_ptr<const Prepared> prepared = find_plan();
    check_writes();
    try {
      find_addresses(*prepared);
    } catch (const PythonError&) {
      if (!PyErr_ExceptionMatches(hooks.cannot_allocate)) throw;
      // The planner may do without a workspace. If it cannot, the allocator refuses again.
      PyErr_Clear();
      allocated_.clear();
      can_allocate_ = false;
      prepared = find_plan();
      find_addresses(*prepared);
    }
    without_gil([&] { prepared->program->run(addresses_, scalars_, stream_); });
    auto result = [&](size_t i) {
      size_t buffer = prepared->results[i];
      return Ref::share(allocated_.has(buffer) ? allocated_[buffer].get()
                                               : array_arguments_[buffer]);
    };
    size_t count = prepared->results.size();
    return count == 1 ? result(0) : make_tuple(count, result);
  }

 private:
  const Array& first() const { return arrays_[0]; }

  // Returns false if an array is JAX's, since XLA must then make the call.
  bool open_arrays() {
    for (size_t i = 0, count = operation_.arrays.size(); i < count; ++i) {
      PyObject* argument = array_arguments_[i];
      if (argument == Py_None) continue;
      const auto& parameter = operation_.arrays[i];
      const Producer& producer = producer_of(argument);
      if (parameter.may_be_number && producer.role == Producer::kNumber) continue;
      arrays_.add(i).open(parameter.name, argument, producer);
      if (arrays_[i].producer->role == Producer::kJax) return false;
      if (parameter.is_written) written_ |= uint64_t{1} << i;
    }
    if (!arrays_.has(0)) {
      fail(Failure::kInvalidArgument,
           std::string(as_text(operation_.arrays[0].name)) + " must be an array, not None");
    }
    return true;
  }

  void read_arrays() {
    const bool is_explicit = stream_argument_ != Py_None;
    if (first().producer->exchange) arrays_[0].borrow();
    stream_ = first().current_stream();
    if (is_explicit) {
      Ref handle = call(hooks.stream_handle, stream_argument_);
      Handle current = std::exchange(stream_, reinterpret_cast<Handle>(as_unsigned(handle.get())));
      is_current_stream_ = stream_ == current;
    }
    for_each_bit(arrays_.used(), [&](int i) {
      Array& array = arrays_[i];
      // Another framework's array may have been written on that framework's own stream.
      bool is_ordered = is_explicit || array.producer->framework == first().producer->framework;
      if (!array.producer->exchange || !is_ordered) {
        array.import(stream_object(), is_ordered);
      } else if (i) {
        array.borrow();
      }
      if (array.device != first().device) {
        fail(Failure::kInvalidArgument,
             first().label() + " is on GPU " + std::to_string(first().device) + ", but " +
                 array.label() + " is on GPU " + std::to_string(array.device) +
                 ": move them to one device");
      }
      array.check_hidden_state();
    });
  }

  void read_scalars() {
    for (size_t i = 0, count = operation_.scalars.size(); i < count; ++i) {
      PyObject* argument = scalar_arguments_[i];
      if (argument == Py_None) continue;
      const auto& parameter = operation_.scalars[i];
      if (parameter.array >= 0 && arrays_.has(parameter.array)) continue;
      scalars_[i] =
          parameter.is_integer ? integer_cell(parameter, argument) : real_cell(parameter, argument);
      present_scalars_ |= 1u << i;
    }
  }

  uint64_t real_cell(const Operation::ScalarParameter& parameter, PyObject* argument) const {
    double value = PyFloat_CheckExact(argument) ? PyFloat_AsDouble(argument) : NAN;
    // Any real scalar may be a positive, normal float32. Python judges the rest.
    if (!(value >= FLT_MIN && value <= FLT_MAX)) {
      Ref checked = call(hooks.check_scalar, parameter.name, argument, operation_.object);
      value = PyFloat_AsDouble(checked.get());
    }
    float rounded = static_cast<float>(value);
    uint32_t bits;
    std::memcpy(&bits, &rounded, sizeof bits);
    return bits;
  }

  uint64_t integer_cell(const Operation::ScalarParameter& parameter, PyObject* argument) const {
    long long number;
    if (is_int_within(argument, parameter.least, parameter.most, number)) return number;
    Ref checked = call(hooks.check_scalar, parameter.name, argument, operation_.object);
    return PyLong_AsUnsignedLongLongMask(checked.get());
  }

  static void check_hint(PyObject* name, PyObject* argument) {
    long long number;
    if (argument == Py_None || is_int_within(argument, 0, LLONG_MAX, number)) return;
    call(hooks.check_hint, name, argument);
  }

  std::shared_ptr<const Prepared> find_plan() {
    Signature signature;
    signature.add(generation);
    signature.add(&operation_);
    signature.add(first().producer->framework);
    signature.add(first().device);
    signature.add(arrays_.used());
    signature.add(uint64_t{can_allocate_} << 32 | present_scalars_);
    for_each_bit(arrays_.used(), [&](int i) { signature.add_kind(arrays_[i].layout); });
    PyObject* const* argument = option_arguments_;
    for (const auto& [name, is_hint] : operation_.options) {
      is_hint ? check_hint(name, *argument++) : signature.add_option(*argument++);
    }
    const size_t family_bytes = signature.bytes().size();
    for_each_bit(arrays_.used(), [&](int i) { signature.add_sizes(arrays_[i].layout); });
    if (!signature.is_complete()) return prepare({});
    if (auto found = plans.find(signature.bytes())) return found;
    auto prepared = prepare(signature.bytes().substr(0, family_bytes));
    plans.insert(signature.bytes(), prepared);
    return prepared;
  }

  // `family` is the signature less its sizes. It is empty if the call has no faithful signature.
  std::shared_ptr<const Prepared> prepare(std::string_view family) const {
    for_each_bit(written_, [&](int i) {
      if (!overlaps_itself(arrays_[i].layout)) return;
      fail(Failure::kInvalidArgument,
           arrays_[i].label() + " is written, but its elements overlap one another, as a " +
               "broadcast array's do: pass an array with memory of its own");
    });
    const std::vector<int64_t> sizes = all_sizes();
    size_t hits;
    if (auto replayed = replay_in_family(family, sizes, first().device, hits)) return replayed;

    Ref layouts(PyDict_New());
    for_each_bit(arrays_.used(), [&](int i) {
      if (PyDict_SetItem(layouts.get(), arrays_[i].name, describe_layout(arrays_[i].layout).get())) {
        throw PythonError{};
      }
    });
    Ref options = as_tuple(option_arguments_, operation_.options.size());
    Ref key(PyBytes_FromStringAndSize(family.data(), family.size()));
    Ref answer(PyObject_CallFunction(hooks.prepare, "OOOIOiOOn", operation_.object, layouts.get(),
                                     options.get(), present_scalars_, first().producer->framework,
                                     first().device, can_allocate_ ? Py_True : Py_False, key.get(),
                                     static_cast<Py_ssize_t>(hits)));
    auto prepared = std::make_shared<const Prepared>(item(answer.get(), 0), first().device);
    if (PyObject* recorded = item(answer.get(), 1); recorded != Py_None) {
      add_to_family(family, as_bytes(recorded), prepared);
    }
    return prepared;
  }

  // The shape and then the strides of each array.
  std::vector<int64_t> all_sizes() const {
    int64_t sizes[kMaxArrays * 2 * kMaxRank], *end = sizes;
    for_each_bit(arrays_.used(), [&](int i) {
      const Layout& layout = arrays_[i].layout;
      end = std::copy_n(layout.strides, layout.rank, std::copy_n(layout.shape, layout.rank, end));
    });
    return {sizes, end};
  }

  void check_writes() const {
    for_each_bit(written_, [&](int i) {
      const Array& target = arrays_[i];
      if (target.is_read_only) {
        fail(Failure::kInvalidArgument, target.label() + " is read-only: pass a writable array");
      }
      uint64_t checked = written_ & ((uint64_t{2} << i) - 1);  // itself, and pairs already seen
      for_each_bit(arrays_.used() & ~checked, [&](int j) {
        const Array& other = arrays_[j];
        bool may_alias = operation_.arrays[i].may_alias >> j & 1;
        if (may_alias && same_elements(target.layout, other.layout)) return;
        if (overlap(target.layout, other.layout)) {
          fail(Failure::kInvalidArgument,
               target.label() + " is written, but overlaps " + other.label() +
                   (may_alias ? ": pass the very same view, or separate memory"
                              : ": give it memory of its own"));
        }
      });
    });
  }

  void find_addresses(const Prepared& prepared) {
    std::fill_n(addresses_, prepared.program->buffers(), 0);
    for_each_bit(arrays_.used(), [&](int i) { addresses_[i] = arrays_[i].layout.address; });
    for (const auto& allocation : prepared.allocations) allocate(allocation);
  }

  void allocate(const Prepared::Allocation& allocation) {
    PyObject* on_current = allocation.on_current.get();
    Ref& made = allocated_.add(allocation.buffer);
    if (!is_current_stream_ || on_current == Py_None) {
      made = call(allocation.on_stream.get(), allocation.layout.get(), stream_object());
    } else {
      made = Ref(PyObject_CallObject(on_current, allocation.layout.get()));
    }
    Array array;
    array.open(allocation.name.get(), made.get(), producer_of(made.get()));
    array.producer->exchange ? array.borrow() : array.import(stream_object(), true);
    if (array.layout.address % 16) {
      fail(Failure::kUnsupported, "the framework's allocator did not align " + array.label() +
                                      " to 16 bytes: pass an array of your own");
    }
    addresses_[allocation.buffer] = array.layout.address;
  }

  PyObject* stream_object() {
    if (!stream_object_.get()) stream_object_ = Ref(PyLong_FromVoidPtr(stream_));
    return stream_object_.get();
  }

  const Operation& operation_;
  PyObject *const *array_arguments_, *const *option_arguments_, *const *scalar_arguments_;
  PyObject* stream_argument_;
  Handle stream_;
  Ref stream_object_;
  bool is_current_stream_ = true;
  bool can_allocate_ = true;
  uint64_t written_ = 0;          // a bit for each array
  uint32_t present_scalars_ = 0;  // a bit for each scalar
  Slots<Array, kMaxArrays> arrays_;
  Slots<Ref, kMaxBuffers> allocated_;
  uint64_t addresses_[kMaxBuffers];
  uint64_t scalars_[kMaxScalars];
};

}  // namespace

Ref run_call(const Operation& operation, PyObject* const* values) {
  Call call(operation, values);
  return call.run();
}

Ref group_values(const Operation& operation, PyObject* const* values) {
  auto take = [&](size_t count) { return as_tuple(std::exchange(values, values + count), count); };
  Ref arrays = take(operation.arrays.size());
  Ref options = take(operation.options.size());
  Ref scalars = take(operation.scalars.size());
  return Ref(
      PyTuple_Pack(5, operation.object, arrays.get(), options.get(), scalars.get(), *values));
}

Ref run_tuples(PyObject* const* arguments) {
  const Operation& operation = Operation::of(arguments[0]);
  PyObject *values[kMaxValues + 1], **next = values;
  auto append = [&](PyObject* tuple, Py_ssize_t size) {
    if (PyTuple_Size(tuple) != size) {
      fail(Failure::kInternal, "the arguments do not line up with the operation's names");
    }
    for (Py_ssize_t i = 0; i < size; ++i) *next++ = item(tuple, i);
  };
  append(arguments[1], operation.arrays.size());
  append(arguments[2], operation.options.size());
  append(arguments[3], operation.scalars.size());
  *next = arguments[4];
  return run_call(operation, values);
}

void forget_plans() {
  ++generation;
  plans.clear();
  forget_families();
}

size_t cached_plans() { return plans.size(); }

}  // namespace aot
