/* What both sides of the native hot path know of the transport: the board's columns, the nesting
 * of a space, packed work and the alarm. Each has its definition in the Python file of its name.
 */
#ifndef STEPWELL_TRANSPORT_NATIVE_H
#define STEPWELL_TRANSPORT_NATIVE_H

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* What a function makes of its input. ODD input is for the Python twin, and has changed nothing. */
typedef enum { ERROR = -1, ODD = 0, USUAL = 1 } Verdict;

/* As `time.monotonic`. */
static inline double monotonic(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
}

static inline int current_core(void) {
#ifdef __linux__
    return sched_getcpu();
#else
    return 0;
#endif
}

/* Setting up. An object's constructor puts all that it points to in one list, `kept`. After the
 * first error these functions do nothing, so the constructor checks for one only at its end. */

/* The attribute at a dotted path, as a reference that `kept` owns. */
static inline PyObject *find(PyObject *kept, PyObject *root, const char *path) {
    if (PyErr_Occurred()) return NULL;
    size_t length = strcspn(path, ".");
    PyObject *name = PyUnicode_FromStringAndSize(path, (Py_ssize_t)length);
    PyObject *found = name ? PyObject_GetAttr(root, name) : NULL;
    int failed = !found || PyList_Append(kept, found);
    Py_XDECREF(name);
    Py_XDECREF(found);
    return failed ? NULL : path[length] ? find(kept, found, path + length + 1) : found;
}

static inline long find_number(PyObject *kept, PyObject *root, const char *path) {
    PyObject *found = find(kept, root, path);
    return !found || found == Py_None ? -1 : PyLong_AsLong(found);
}

/* The memory of an array or a memoryview that is contiguous. */
static inline void *find_data(PyObject *kept, PyObject *root, const char *path) {
    PyObject *found = find(kept, root, path);
    if (!found) return NULL;
    if (PyArray_Check(found)) return PyArray_DATA((PyArrayObject *)found);
    PyObject *view = PyMemoryView_FromObject(found); /* Its own, which nobody else can release. */
    int failed = !view || PyList_Append(kept, view);
    Py_XDECREF(view);
    return failed ? NULL : PyMemoryView_GET_BUFFER(view)->buf;
}

/* board.py */

typedef struct {
    PyArrayObject *array; /* A contiguous row for each env. */
    char *data;
    npy_intp row_bytes;
} Column;

static inline Column column_of(PyObject *object) {
    if (!object) return (Column){0};
    PyArrayObject *array = (PyArrayObject *)object;
    npy_intp rows = PyArray_DIM(array, 0);
    return (Column){array, PyArray_BYTES(array), rows ? PyArray_NBYTES(array) / rows : 0};
}

static inline char *row_of(const Column *column, int64_t row) {
    return column->data + row * column->row_bytes;
}

/* Whether the axes of `array`, from `first` on, are those of one row. */
static inline bool has_row_shape(PyArrayObject *array, int first, const Column *column) {
    int axes = PyArray_NDIM(column->array) - 1;
    return PyArray_NDIM(array) - first == axes &&
           (!axes || PyArray_CompareLists(PyArray_DIMS(array) + first,
                                          PyArray_DIMS(column->array) + 1, axes));
}

typedef struct {
    Column *at;
    Py_ssize_t count;
} Columns;

static inline Columns find_columns(PyObject *kept, PyObject *root, const char *path) {
    PyObject *arrays = find(kept, root, path);
    Py_ssize_t count = arrays ? PyList_Size(arrays) : 0;
    Columns columns = {PyMem_Calloc((size_t)count + 1, sizeof(Column)), 0};
    if (!columns.at) PyErr_NoMemory();
    for (; columns.at && columns.count < count; columns.count++)
        columns.at[columns.count] = column_of(PyList_GET_ITEM(arrays, columns.count));
    return columns;
}

typedef struct {
    Columns leaves;
    PyObject *infos; /* The `BlobColumn`. */
    Column info_data;
    int32_t *info_sizes;
} Frame;

static inline Frame find_frame(PyObject *kept, PyObject *root, const char *path) {
    PyObject *frame = find(kept, root, path);
    Frame found = {.leaves = find_columns(kept, frame, "arrays")};
    found.infos = find(kept, frame, "infos");
    found.info_data = column_of(find(kept, frame, "infos.data"));
    found.info_sizes = find_data(kept, frame, "infos.sizes");
    return found;
}

/* A row's mark publishes all that was written to the row before it. */
typedef _Atomic int64_t Mark;

/* spaces.py */

typedef Verdict (*Visit)(void *context, Py_ssize_t leaf, PyObject *value);

/* Visit the leaves of a value that is made of plain dicts and tuples, as `Layout.tree` is. */
static inline Verdict visit_leaves(PyObject *tree, PyObject *value, Visit visit, void *context,
                                   Py_ssize_t *leaf) {
    if (tree == Py_None) return visit(context, (*leaf)++, value);
    if (Py_TYPE(value) != Py_TYPE(tree)) return ODD;
    Verdict verdict = USUAL;
    if (PyTuple_CheckExact(tree)) {
        if (PyTuple_GET_SIZE(value) != PyTuple_GET_SIZE(tree)) return ODD;
        for (Py_ssize_t i = 0; verdict == USUAL && i < PyTuple_GET_SIZE(tree); i++)
            verdict = visit_leaves(PyTuple_GET_ITEM(tree, i), PyTuple_GET_ITEM(value, i), visit,
                                   context, leaf);
        return verdict;
    }
    PyObject *key, *branch;
    for (Py_ssize_t at = 0; verdict == USUAL && PyDict_Next(tree, &at, &key, &branch);) {
        PyObject *part = PyObject_GetItem(value, key);
        if (!part) return PyErr_ExceptionMatches(PyExc_KeyError) ? (PyErr_Clear(), ODD) : ERROR;
        verdict = visit_leaves(branch, part, visit, context, leaf);
        Py_DECREF(part);
    }
    return verdict;
}

/* messages.py and channel.py */

enum { STEP_WITH_AUTORESET, STEP, RESET, STEP_OR_RESET };
enum { NO_SEED = -1 };

/* A packed `Work` as it crosses a pipe. Its rows follow, and then its seeds, all as int64. */
typedef struct {
    int64_t negative_size; /* Of all after this field. */
    int64_t ticket;
    int32_t op;
    bool eager, seeded;
} WorkHead;
_Static_assert(sizeof(WorkHead) == 24, "as messages.py packs it");

/* status.py */

enum { DOING, ROW, SINCE, TICKET, STOP };
enum { WAITING = 1, RESETTING = 3, STEPPING = 4, AUTORESETTING = 5 };
enum { WHOLE_BLOCK = -1 };

/* inbox.py */

enum { SLOT_CLOSED, SLOT_OPEN, SLOT_FULL };

typedef struct {
    _Atomic int64_t state, pipe_written;
    _Atomic int64_t core; /* Where the worker last opened it. */
    double filled_at;
    int64_t size, data[499];
} Slot;
_Static_assert(sizeof(Slot) == 4096 - 64, "as status.py lays it out");

/* A process that yields its core to a busy program gets it back only after a whole time slice,
 * where one that sleeps would be woken sooner, or elsewhere. So it stops waiting awake for a while
 * if such delays come close together. Those in which it kept its core do not count: the host of a
 * virtual machine had taken that, and a core that sleeps would get it back even later. */
typedef struct {
    _Atomic int strikes;
    _Atomic long switches;
    _Atomic double until;
} Backoff;

static inline bool has_given_way(Backoff *backoff) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return atomic_exchange(&backoff->switches, usage.ru_nivcsw) != usage.ru_nivcsw;
}

static inline void note_delay(Backoff *backoff, double now, double delay) {
    int strikes = backoff->strikes;
    if (delay < 1e-3 || !has_given_way(backoff)) {
        if (strikes) backoff->strikes = strikes - 1;
    } else if (strikes < 12) {
        backoff->strikes = strikes + 6;
    } else {
        backoff->until = now + fmin(20 * delay, 0.1);
    }
}

static inline bool move_slot(Slot *slot, int64_t from, int64_t to) {
    return atomic_compare_exchange_strong(&slot->state, &from, to);
}

/* alarm.py */

typedef struct {
    _Atomic int64_t *cells; /* The setting, and then a count per worker. */
    Py_ssize_t workers;
} Alarm;

static inline Alarm find_alarm(PyObject *kept, PyObject *root, const char *path) {
    PyObject *alarm = find(kept, root, path), *cells = find(kept, alarm, "cells");
    return (Alarm){find_data(kept, alarm, "cells"), cells ? PyObject_Length(cells) - 1 : 0};
}

static inline int64_t alarm_total(const Alarm *alarm) {
    int64_t total = 0;
    for (Py_ssize_t worker = 0; worker < alarm->workers; worker++)
        total += atomic_load(&alarm->cells[1 + worker]);
    return total;
}

static inline bool alarm_set(const Alarm *alarm, int64_t total) {
    if (total < atomic_load(alarm->cells)) atomic_store(alarm->cells, total);
    return alarm_total(alarm) < total;
}

static inline bool alarm_count(const Alarm *alarm, Py_ssize_t worker, int64_t rows) {
    atomic_fetch_add(&alarm->cells[1 + worker], rows);
    if (alarm_total(alarm) < atomic_load(alarm->cells)) return false;
    atomic_store(alarm->cells, INT64_MAX);
    return true;
}

/* A module that needs no GIL, with one type or none. */
static inline PyObject *make_module(PyModuleDef *definition, PyTypeObject *type) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    PyObject *module = PyModule_Create(definition);
    if (module && type && PyModule_AddType(module, type)) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}

#endif
