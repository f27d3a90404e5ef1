// Plans new sizes from templates. A family is the calls whose signatures differ only in their sizes.
// aot_attention/_launch/templates.py decides when to record a template. The GIL guards all of this.
#pragma once

#include <memory>

#include "python/operation.h"

namespace aot {

// Null if no template of the family fits. `hits` is then the calls served since the last such.
std::shared_ptr<const Prepared> replay_in_family(std::string_view family,
                                                 const std::vector<int64_t>& sizes, int device,
                                                 size_t& hits);

// The template's outputs are the shape and then the strides of each of the example's allocations.
void add_to_family(std::string_view family, std::string_view encoded_template,
                   std::shared_ptr<const Prepared> example);

void forget_families();

// (encoded template, sizes) -> (encoded plan, outputs) or None
Ref replay_template(PyObject* arguments);

}  // namespace aot
