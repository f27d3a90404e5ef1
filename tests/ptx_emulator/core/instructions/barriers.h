#pragma once

#include "../machine.h"

// The mbarrier at a generic address. Fails unless it is initialised and intact.
std::shared_ptr<MBarrier> const& find_mbarrier(Warp const& w, Space space, u64 address);
