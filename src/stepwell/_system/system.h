/* All that the C needs of the operating system. Each system's header defines:
 *
 *   monotonic               As in this package's Python. It is the same in every process.
 *   current_core            Where this thread runs, or 0 where that cannot be told.
 *   yield_core              Lets any other thread that is ready have the core.
 *   has_given_way           Whether the core may have gone to another program since the last call.
 *   Descriptor              One end of a pipe or of a bell. No valid one is negative.
 *   has_input               Whether reading would return at once.
 *   read_in_time            The bytes read, 0 at the end, `NO_INPUT_YET`, or minus an error number.
 *   write_what_fits         The bytes written, which are none after any error.
 *   has_other_event         Waits on an epoll. Where there is none, the general path waits.
 *   raise_system_error      Raises `OSError` for an error number.
 *   Monitor                 A lock with a condition, on which one thread sleeps.
 *   Thread                  A thread that takes no signals and never runs Python's handlers.
 *   current_process         Tells a forked child from its parent.
 *
 * Only `raise_system_error` needs the GIL.
 */
#ifndef STEPWELL_SYSTEM_H
#define STEPWELL_SYSTEM_H

#include <Python.h>

#include <stdatomic.h>
#include <stdbool.h>

#define NO_INPUT_YET PY_SSIZE_T_MIN

enum { STACK_BYTES = 8 << 20 }; /* A main thread's on Linux. The default can be a sixteenth. */

#ifdef _WIN32
#include "windows_calls.h"
#else
#include "posix_calls.h"
#endif

#endif
