/* What the caller's hot path points to. The Python objects own all of it. */
#ifndef STEPWELL_POOL_STATE_H
#define STEPWELL_POOL_STATE_H

#include "stepwell/_transport/native.h"

enum { IDLE, ENDED, NEW, FAILED, BUSY }; /* ledger.py */
enum { BLOCKS = 16 };

static PyObject *name_append, *name_release; /* Methods of a deque and of a lock. */

/* The attributes that are read at each call, as the descriptors of their `__slots__`. */
#define ATTRIBUTES(X)                                                                            \
    X(supervisor_refusal) X(supervisor_next_patrol) X(waiters_news) X(waiters_listener)          \
    X(waiters_epoll) X(waiters_epoll_descriptor) X(link_outbox) X(link_pipe) X(link_slot)        \
    X(scope_all) X(scope_closed) X(rows_ids) X(rows_numbers) X(rows_index) X(wait_rows)          \
    X(wait_owner) X(wait_wanted) X(wait_news) X(wait_deadline) X(wait_until) X(rows_backlog)
#define DECLARE(name) PyObject *name;

typedef struct {
    PyObject *as_array;
    const int64_t *bounds; /* For whole numbers: pairs, of which there is one, or one per entry. */
    npy_intp pairs;
} ActionCheck;

typedef struct {
    Column pages;
    int64_t *counts; /* NULL in a pool that has no journal. */
    PyObject *unseeded, *aside, *crc32;
} Journal;

typedef struct {
    PyObject_HEAD
    PyObject *kept;
    PyObject *general_post, *general_wait, *general_take, *general_close;
    PyObject *Rows, *Batch, *Finals, *Infos, *Blobs;
    ATTRIBUTES(DECLARE)

    PyObject *supervisor, *waiters, *acquire, *release, *links, *backlogged, *sleepers, *notices;
    double *seconds_waited;
    int64_t *starts; /* The first row of each worker, and the end. */
    int64_t *quotas; /* Room to work out the alarm's, under the lock. */
    Descriptor bell;
    /* Reasons to wait awake: the latest request found its workers awake, each on a core of its
     * own; and the latest wait was short. */
    _Atomic bool workers_are_awake, came_soon;
    Backoff backoff;

    PyObject *numbers, *lost, *errors, *strikes, *cut, *options, *next_seeds;
    int8_t *states, *ops;
    int64_t *tickets, *owners, *lengths, *final_lengths, *steps, *episodes;
    PyObject **seeds;
    Column returns, final_returns;
    int64_t shortest_backlog, calls_per_backlog;

    PyObject *layout;
    ActionCheck *checks;
    Columns last_good;
    Journal journal;
    PyObject *blocks[BLOCKS]; /* See arrays.h. */
    unsigned next_block;

    /* Shared memory. `mapped` owns it until the pool closes, and so does each call meanwhile. */
    PyObject *mapped;
    Board board;
} HotPath;

static inline PyObject *get(PyObject *object, PyObject *attribute) {
    return Py_TYPE(attribute)->tp_descr_get(attribute, object, NULL);
}

static inline int set(PyObject *object, PyObject *attribute, PyObject *value) {
    return Py_TYPE(attribute)->tp_descr_set(attribute, object, value);
}

/* On an error these give -1, NaN and false. None is -1 too. */

static inline int64_t int_at(PyObject *object, PyObject *attribute) {
    PyObject *value = get(object, attribute);
    int64_t number = value && value != Py_None ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

static inline double float_at(PyObject *object, PyObject *attribute) {
    PyObject *value = get(object, attribute);
    double number = value ? PyFloat_AsDouble(value) : NAN;
    Py_XDECREF(value);
    return number;
}

static inline bool is_at(PyObject *object, PyObject *attribute, PyObject *expected) {
    PyObject *value = get(object, attribute);
    Py_XDECREF(value);
    return value == expected;
}

/* A reference to the shared memory for the length of a call; NULL, and no error, once closed. */
static inline PyObject *hold_memory(HotPath *self) {
    PyObject *mapped = PySequence_GetItem(self->mapped, 0);
    if (mapped == Py_None) Py_CLEAR(mapped);
    return mapped;
}

/* The pool's lock. No Python code runs while this file's functions hold it, and so no signal
 * handler. A pool that is closed, or is the parent's in a forked child, is for the general path. */
static inline void unlock(HotPath *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(self->release));
    PyErr_Restore(type, error, traceback);
}

static inline Verdict lock(HotPath *self) {
    if (PyErr_Occurred()) return ERROR;
    if (!is_at(self->supervisor, self->supervisor_refusal, Py_None)) return ODD;
    PyObject *acquired = PyObject_CallNoArgs(self->acquire);
    if (!acquired) return ERROR;
    Py_DECREF(acquired);
    if (is_at(self->supervisor, self->supervisor_refusal, Py_None)) return USUAL;
    unlock(self);
    return ODD;
}

/* Whether a row is in one of the ledger's dicts or sets, which are mostly empty. */
static inline bool is_among(PyObject *rows, int64_t row) {
    PyObject *key = PyLong_FromLongLong(row);
    int found = key ? PySequence_Contains(rows, key) : -1;
    Py_XDECREF(key);
    return found != 0;
}

static inline bool is_answered(HotPath *self, int64_t row) {
    return atomic_load_explicit(&self->board.answered[row], memory_order_acquire) == self->tickets[row];
}

static inline bool is_ready(HotPath *self, int64_t row, int64_t owner) {
    return self->owners[row] == owner && is_answered(self, row);
}

/* The arrays of a `Rows`, which it keeps alive and never changes. */
typedef struct {
    const int64_t *ids, *numbers;
    Py_ssize_t count;
    bool is_one_run;
    PyObject *object;
} Rows;

static inline const int64_t *ints_at(PyObject *object, PyObject *attribute, Py_ssize_t *count) {
    PyObject *value = object ? get(object, attribute) : NULL;
    if (!value) return NULL;
    Py_DECREF(value);
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_TYPE(array) != NPY_INT64 ||
        !PyArray_ISCARRAY_RO(array)) {
        PyErr_SetString(PyExc_TypeError, "rows must be contiguous arrays of int64");
        return NULL;
    }
    *count = PyArray_SIZE(array);
    return PyArray_DATA(array);
}

static inline Rows read_rows(const HotPath *self, PyObject *object) {
    Rows rows = {.object = object};
    rows.ids = ints_at(object, self->rows_ids, &rows.count);
    rows.numbers = rows.ids ? ints_at(object, self->rows_numbers, &rows.count) : NULL;
    PyObject *index = rows.numbers ? get(object, self->rows_index) : NULL;
    rows.is_one_run = index && PySlice_Check(index);
    Py_XDECREF(index);
    return index ? rows : (Rows){0};
}

/* Move a position on past whole runs of envs with nothing in flight, which for a few requests to a
 * large pool is several times as fast as a look at each. It never passes the last env. */
static inline Py_ssize_t skip_idle(const HotPath *self, Rows rows, Py_ssize_t position) {
    enum { RUN = 128 };
    for (; position % RUN == 0 && rows.is_one_run && position + RUN < rows.count; position += RUN) {
        const int64_t *owners = self->owners + rows.numbers[0] + position;
        int64_t any = 0;
        for (int i = 0; i < RUN; i++) any |= owners[i];
        if (any) break;
    }
    return position;
}

/* As `Ledger.next_in_backlog`. It returns the place of the first of them, or -1. */
static inline Py_ssize_t find_in_backlog(HotPath *self, Rows rows, int64_t owner, Py_ssize_t most,
                                         int64_t *positions) {
    PyObject *backlog = get(rows.object, self->rows_backlog);
    Py_ssize_t first = -1, found = 0;
    if (backlog && backlog != Py_None) {
        int64_t(*entries)[2] = PyArray_DATA((PyArrayObject *)backlog);
        Py_ssize_t size = PyArray_DIM((PyArrayObject *)backlog, 0);
        for (Py_ssize_t i = 0; found < most && most - found <= size - i; i++) {
            int64_t row = rows.numbers[entries[i][0]];
            if (self->tickets[row] != entries[i][1] || !is_ready(self, row, owner)) continue;
            if (positions) positions[found] = entries[i][0];
            if (!found++) first = i;
        }
    }
    Py_XDECREF(backlog);
    return found == most ? first : -1;
}

/* Whether these are all rows, in order. Those are worked on a column at a time, which for
 * thousands of cheap envs takes a fraction of the time. */
static inline bool is_whole_pool(const HotPath *self, Rows rows) {
    if (rows.count != self->board.count) return false;
    int64_t differences = 0;
    for (Py_ssize_t i = 0; !rows.is_one_run && i < rows.count; i++)
        differences |= rows.numbers[i] ^ i;
    return !differences;
}

static inline void fill(int64_t *values, int64_t value, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) values[i] = value;
}

/* `memcmp` uses the processor's widest vectors, which a loop in a portable build cannot. It is not
 * for what a worker may be writing: it reads the first difference twice, and finds all to be equal
 * if that one has gone meanwhile. */
static inline bool all_alike(const void *values, size_t size, Py_ssize_t count) {
    return !memcmp(values, (const char *)values + size, (count - 1) * size);
}

static inline bool all_equal(const int64_t *values, int64_t value, Py_ssize_t count) {
    return values[0] == value && all_alike(values, sizeof *values, count);
}

static inline bool is_all_ready(const HotPath *self, Rows rows, int64_t owner) {
    if (!is_whole_pool(self, rows) || !all_equal(self->owners, owner, rows.count)) return false;
    const int64_t *tickets = self->tickets, *answered = plain_marks(self->board.answered);
    int64_t differences = 0;
    for (Py_ssize_t row = 0; row < rows.count; row++) differences |= answered[row] ^ tickets[row];
    atomic_thread_fence(memory_order_acquire);
    return !differences;
}

static inline PyObject *vector(Py_ssize_t count, int type) {
    return PyArray_SimpleNew(1, &(npy_intp){count}, type);
}

#define DATA(type, array) ((type *)PyArray_DATA((PyArrayObject *)(array)))

#endif
