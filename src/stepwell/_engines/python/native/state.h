/* What a worker's hot path points to. The Python objects own all of it. */
#ifndef STEPWELL_ENGINES_STATE_H
#define STEPWELL_ENGINES_STATE_H

#include "stepwell/_transport/native.h"

enum { READ_BYTES = 65536, LONGEST_SLEEP_MS = 250, MOST_KEYS = 64, FORMATS = 8 };

typedef struct {
    Descriptor descriptor;
    Slot *slot;
    double awake_seconds;
    Backoff backoff;
    bool came_soon;
} Inbox;

typedef struct {
    PyObject_HEAD
    PyObject *kept;
    Board board;
    Writer writer;
    PyObject *members;
    char *is_fork; /* Then the general path ends this process. */
    PyObject *general_step, *record_step, *record_reset, *write_info, *answer, *fail;
    PyObject *record_format, *formats; /* The latest few, as (keys and types, header, sizes). */
    unsigned next_format;
    double report_every;
    int64_t unreported;

    PyObject *given_inbox;
    Inbox inbox;
    int64_t received[READ_BYTES / sizeof(int64_t)];
} Stepper;

static PyObject *name_step, *name_reset;

#endif
