#pragma once

// Comes before xgrammar's sources. They cannot be interrupted, but have debug checks in all their loops,
// which this turns into looks at the thread's WorkLimit. The first two headers check inside destructors.
#include <support/logging.h>
#include <support/recursion_guard.h>

#include "coordinator/text/work_limit.h"

#undef XGRAMMAR_DCHECK
#define XGRAMMAR_DCHECK(condition) \
  while (::gorgon::WorkLimit::tick(), false) XGRAMMAR_CHECK(condition)
