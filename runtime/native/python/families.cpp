#include "python/families.h"

#include <list>
#include <map>

#include "core/template.h"

namespace aot {
namespace {

constexpr size_t kMostFamilies = 256, kMostTemplates = 64;

struct Recording {
  Template arithmetic;
  std::shared_ptr<const Prepared> example;
};

struct Family {
  std::list<Recording> recordings;  // the most recently used first
  size_t hits = 0;
};

using Families = std::map<std::string, Family, std::less<>>;
auto& families = *new Families;  // never destroyed: it holds Python objects

// Making a tuple may run other threads, so nothing here belongs to a family.
std::shared_ptr<const Prepared> resized(std::shared_ptr<const Prepared> example, std::string plan,
                                        const std::vector<int64_t>& outputs, int device) {
  auto prepared = std::make_shared<Prepared>();
  size_t next = 0;
  auto number = [&](Py_ssize_t) { return Ref(PyLong_FromLongLong(outputs.at(next++))); };
  for (const auto& [buffer, name, on_stream, on_current, layout] : example->allocations) {
    Py_ssize_t rank = PyTuple_Size(item(layout.get(), 0));
    Ref shape = make_tuple(rank, number), strides = make_tuple(rank, number);
    prepared->allocations.push_back(
        {buffer, Ref::share(name.get()), Ref::share(on_stream.get()), Ref::share(on_current.get()),
         Ref(PyTuple_Pack(3, shape.get(), strides.get(), item(layout.get(), 2)))});
  }
  prepared->results = example->results;
  without_gil([&] { prepared->program.emplace(plan, device); });
  return prepared;
}

}  // namespace

std::shared_ptr<const Prepared> replay_in_family(std::string_view family,
                                                 const std::vector<int64_t>& sizes, int device,
                                                 size_t& hits) {
  hits = 0;
  auto found = families.find(family);
  if (found == families.end()) return nullptr;
  auto& recordings = found->second.recordings;
  for (auto each = recordings.begin(); each != recordings.end(); ++each) {
    Template& arithmetic = each->arithmetic;
    if (!arithmetic.replay(sizes)) continue;
    recordings.splice(recordings.begin(), recordings, each);
    ++found->second.hits;
    std::vector<int64_t> outputs(arithmetic.outputs());
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = arithmetic.output(i);
    return resized(each->example, arithmetic.plan(), outputs, device);
  }
  hits = std::exchange(found->second.hits, 0);
  return nullptr;
}

// Dropping a recording may run code that makes a call, so it always comes last.
void add_to_family(std::string_view family, std::string_view encoded_template,
                   std::shared_ptr<const Prepared> example) {
  Families dropped;
  if (families.size() >= kMostFamilies && !families.count(family)) dropped.swap(families);
  auto& recordings = families[std::string(family)].recordings;
  recordings.push_front({Template(encoded_template), std::move(example)});
  if (recordings.size() > kMostTemplates) {
    Recording oldest = std::move(recordings.back());
    recordings.pop_back();
  }
}

void forget_families() {
  Families dropped;
  dropped.swap(families);
}

Ref replay_template(PyObject* arguments) {
  PyObject *encoded, *size_tuple;
  parse(arguments, "SO!", &encoded, &PyTuple_Type, &size_tuple);
  std::vector<int64_t> sizes;
  for_each_item(size_tuple, [&](PyObject* size) { sizes.push_back(PyLong_AsLongLong(size)); });
  if (PyErr_Occurred()) throw PythonError{};
  Template arithmetic(as_bytes(encoded));
  if (!arithmetic.replay(sizes)) return Ref::share(Py_None);
  auto output = [&](Py_ssize_t i) { return Ref(PyFloat_FromDouble(arithmetic.output(i))); };
  const std::string& plan = arithmetic.plan();
  return Ref(Py_BuildValue("y#O", plan.data(), static_cast<Py_ssize_t>(plan.size()),
                           make_tuple(arithmetic.outputs(), output).get()));
}

}  // namespace aot
