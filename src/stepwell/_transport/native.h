/* What all the C files know of the transport: the board's columns, the nesting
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

#include "stepwell/_system/system.h"

/* What a function makes of its input. ODD input has changed nothing, and is left to Python. */
typedef enum { ERROR = -1, ODD = 0, USUAL = 1 } Verdict;

/* The garbage collector shows every list and tuple to any thread that asks, so none may have an
 * empty place while Python code can run. */
static inline PyObject *list_of_none(Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) PyList_SET_ITEM(list, i, Py_NewRef(Py_None));
    return list;
}

/* Setting up. Python hands each constructor one flat record, a `Parts`, whose fields are copied to
 * the C fields of the same names. After the first error these functions do nothing, so the
 * constructor checks for one only at its end. */

typedef struct {
    PyObject *record;
    PyObject *kept; /* The list that owns all that has been read. */
} Parts;

static inline PyObject *keep(Parts parts, PyObject *new_reference) {
    int failed = !new_reference || PyList_Append(parts.kept, new_reference);
    Py_XDECREF(new_reference);
    return failed ? NULL : new_reference;
}

static inline PyObject *part(Parts parts, const char *name) {
    return PyErr_Occurred() ? NULL : keep(parts, PyObject_GetAttrString(parts.record, name));
}

static inline void *wrong_part(const char *name, const char *expected) {
    return PyErr_Format(PyExc_TypeError, "the part %s must be %s", name, expected);
}

static inline PyObject *typed_part(Parts parts, const char *name, PyTypeObject *type) {
    PyObject *value = part(parts, name);
    return !value || PyObject_TypeCheck(value, type) ? value : wrong_part(name, type->tp_name);
}

static inline int64_t int_part(Parts parts, const char *name) {
    PyObject *value = part(parts, name);
    return value ? PyLong_AsLongLong(value) : -1;
}

static inline double float_part(Parts parts, const char *name) {
    PyObject *value = part(parts, name);
    return value ? PyFloat_AsDouble(value) : -1;
}

/* The memory of an array or a memoryview, through a view that nobody else can release. */
static inline void *data_part(Parts parts, const char *name, size_t item_size) {
    PyObject *value = part(parts, name);
    PyObject *view = value ? keep(parts, PyMemoryView_FromObject(value)) : NULL;
    if (!view) return NULL;
    Py_buffer *buffer = PyMemoryView_GET_BUFFER(view);
    bool fits = PyBuffer_IsContiguous(buffer, 'C') && (size_t)buffer->itemsize == item_size;
    return fits ? buffer->buf : wrong_part(name, "contiguous, with items of the C type's size");
}

/* Each of these needs `parts` in its scope. */
#define READ(into, name) ((into)->name = part(parts, #name))
#define READ_A(Type, into, name) ((into)->name = typed_part(parts, #name, &Py##Type##_Type))
#define READ_INT(into, name) ((into)->name = int_part(parts, #name))
#define READ_FLOAT(into, name) ((into)->name = float_part(parts, #name))
#define READ_DATA(into, name) ((into)->name = data_part(parts, #name, sizeof *(into)->name))
#define READ_COLUMN(into, name) ((into)->name = column_of(part(parts, #name)))

/* board.py */

typedef struct {
    PyArrayObject *array; /* A contiguous row for each env. */
    char *data;
    npy_intp row_bytes;
} Column;

static inline Column column_of(PyObject *object) {
    if (!object) return (Column){0};
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || !PyArray_NDIM(array) || !PyArray_IS_C_CONTIGUOUS(array))
        return wrong_part("for a column", "a contiguous array"), (Column){0};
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

static inline Columns columns_part(Parts parts, const char *name) {
    PyObject *arrays = typed_part(parts, name, &PyList_Type);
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

#define FRAME_PARTS(name)                                                    \
    (Frame){columns_part(parts, #name "_arrays"), part(parts, #name "_infos"), \
            column_of(part(parts, #name "_info_data")),                      \
            data_part(parts, #name "_info_sizes", sizeof(int32_t))}

/* A row's mark publishes all that was written to the row before it. */
typedef _Atomic int64_t Mark;

/* For a loop over many marks, beside a fence. No compiler makes vectors of atomics, and a vector's
 * aligned words are each read or written whole. */
static inline int64_t *plain_marks(Mark *marks) { return (int64_t *)marks; }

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
    _Atomic int64_t switches;
    _Atomic double until;
} Backoff;

static inline void note_delay(Backoff *backoff, double now, double delay) {
    int strikes = backoff->strikes;
    if (delay < 1e-3 || !has_given_way(&backoff->switches)) {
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

enum { CACHE_LINE = 64, LINE_CELLS = CACHE_LINE / 8 };
#define ALARM_OFF INT64_MAX

typedef struct {
    _Atomic int64_t *setting; /* The counts follow, a line apart, and then the quotas. */
    Py_ssize_t workers;
    bool has_quotas;
} Alarm;

static inline _Atomic int64_t *count_of(const Alarm *alarm, Py_ssize_t worker) {
    return alarm->setting + LINE_CELLS * (1 + worker);
}

static inline _Atomic int64_t *quota_of(const Alarm *alarm, Py_ssize_t worker) {
    return count_of(alarm, alarm->workers) + worker;
}

/* It copies each count to `counts`, if that is given. */
static inline int64_t alarm_total(const Alarm *alarm, int64_t *counts) {
    int64_t total = 0;
    for (Py_ssize_t worker = 0; worker < alarm->workers; worker++) {
        int64_t count = *count_of(alarm, worker);
        if (counts) counts[worker] = count;
        total += count;
    }
    return total;
}

static inline bool alarm_set(const Alarm *alarm, int64_t total, const int64_t *quotas) {
    bool is_off = *alarm->setting == ALARM_OFF;
    for (Py_ssize_t worker = 0; alarm->has_quotas && worker < alarm->workers; worker++) {
        int64_t quota = quotas ? quotas[worker] : 0;
        if (is_off || quota < *quota_of(alarm, worker))
            atomic_store_explicit(quota_of(alarm, worker), quota, memory_order_relaxed);
    }
    if (alarm->has_quotas) atomic_thread_fence(memory_order_seq_cst);
    if (total < *alarm->setting) *alarm->setting = total;
    return alarm_total(alarm, NULL) < total;
}

static inline bool alarm_count(const Alarm *alarm, Py_ssize_t worker, int64_t rows) {
    *count_of(alarm, worker) += rows;
    int64_t setting = *alarm->setting;
    if (setting == ALARM_OFF) return false;
    for (Py_ssize_t offset = 0; alarm->has_quotas && offset < alarm->workers; offset++) {
        Py_ssize_t other = (worker + offset) % alarm->workers;
        if (*count_of(alarm, other) < *quota_of(alarm, other)) return false;
    }
    if (alarm_total(alarm, NULL) < setting) return false;
    *alarm->setting = ALARM_OFF;
    return true;
}

/* parts.py */

typedef struct {
    PyObject *obs_tree, *action_tree;
    bool has_pickled_obs, has_pickled_actions;
    Py_ssize_t count; /* Of its rows. */
    Columns actions;
    Frame now, final;
    Column rewards;
    npy_bool *terminated, *truncated;
    double *step_seconds, *reset_seconds, *answered_at;
    Mark *answered;
    Alarm alarm;
} Board;

static inline void read_board(Board *board, Parts parts) {
    READ(board, obs_tree), READ_INT(board, has_pickled_obs);
    READ(board, action_tree), READ_INT(board, has_pickled_actions);
    READ_INT(board, count);
    board->actions = columns_part(parts, "actions");
    board->now = FRAME_PARTS(now), board->final = FRAME_PARTS(final);
    READ_COLUMN(board, rewards), READ_DATA(board, terminated), READ_DATA(board, truncated);
    READ_DATA(board, step_seconds), READ_DATA(board, reset_seconds);
    READ_DATA(board, answered_at), READ_DATA(board, answered);
    board->alarm.setting = data_part(parts, "alarm_cells", sizeof(int64_t));
    READ_INT(&board->alarm, workers), READ_INT(&board->alarm, has_quotas);
}

static inline void free_board(Board *board) {
    PyMem_Free(board->actions.at);
    PyMem_Free(board->now.leaves.at);
    PyMem_Free(board->final.leaves.at);
}

/* What a worker needs beside its board to answer rows. */
typedef struct {
    volatile double *status;
    PyObject *answer_by_message;
    int index;
    Descriptor bell;
} Writer;

static inline void read_writer(Writer *writer, Parts parts) {
    READ_DATA(writer, status), READ_A(Set, writer, answer_by_message);
    READ_INT(writer, index), READ_INT(writer, bell);
}

/* Count rows that are marked, and wake the caller if they are what it waits for. */
static inline void report_rows(const Writer *writer, const Alarm *alarm, int64_t rows) {
    if (writer->bell < 0 || !alarm_count(alarm, writer->index, rows)) return;
    write_what_fits(writer->bell, &(uint64_t){1}, 8); /* A bell that is full is ringing already. */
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
