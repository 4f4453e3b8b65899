/* `post`: check a request, enter it in the ledger, and send it to the workers. */
#include "journal.h"

typedef struct {
    int64_t row;
    Py_ssize_t place; /* Among the actions of a step, or the seeds of a reset. */
    int8_t op;
} Entry;

/* The packed work for one worker. */
typedef struct {
    Py_ssize_t worker;
    const int64_t *start, *end;
    Descriptor pipe; /* -1 if its link has none. */
    Slot *slot;
    Py_ssize_t written;
} Parcel;

/* So many sleeping workers are woken at once. The others wait for one release of the GIL, since
 * taking that back can cost as much as a thousand writes. */
enum { WOKEN_WITH_THE_GIL = 16 };

typedef struct {
    HotPath *path;
    PyObject *rows;
    Entry *entries; /* By ascending row. NULL for a step of the whole pool, with `op`. */
    int8_t op;
    Py_ssize_t count, steps;
    PyObject *seeds;   /* A tuple, or NULL. */
    PyObject *actions; /* For each leaf, an array to check and one to copy. */
    int64_t owner, ticket;
    bool eager, may_ignore_actions;
    uint64_t cores[4]; /* Those of the workers that were handed their rows, as bits. */
    bool found_all_awake;
    Parcel *parcels; /* Those for workers that are asleep. */
    Py_ssize_t parcel_count;
} Request;

/* Reading the arguments, without the lock */

/* A new array of int64, or NULL: with no error, for ids of a kind that is not usual. */
static PyObject *copy_ids(PyObject *ids) {
    if (PyArray_CheckExact(ids)) {
        PyArrayObject *array = (PyArrayObject *)ids;
        if (PyArray_NDIM(array) != 1 || !PyArray_ISSIGNED(array)) return NULL;
        return PyArray_FromArray(array, PyArray_DescrFromType(NPY_INT64),
                                 NPY_ARRAY_CARRAY | NPY_ARRAY_ENSURECOPY);
    }
    PyObject *listed = PyList_CheckExact(ids) ? PyList_AsTuple(ids) : NULL;
    PyObject *copy = listed ? vector(PyTuple_GET_SIZE(listed), NPY_INT64) : NULL;
    for (Py_ssize_t i = 0; copy && i < PyTuple_GET_SIZE(listed); i++) {
        PyObject *id = PyTuple_GET_ITEM(listed, i);
        int overflow; /* Which gives -1, and that is out of range. */
        int64_t *number = DATA(int64_t, copy) + i;
        *number = PyLong_CheckExact(id) ? PyLong_AsLongLongAndOverflow(id, &overflow) : -1;
    }
    Py_XDECREF(listed);
    return copy;
}

static Verdict select_rows(Request *request, PyObject *scope, PyObject *given) {
    request->rows = get(scope, request->path->scope_all);
    if (!request->rows || given == Py_None) return request->rows ? USUAL : ERROR;
    Rows all = read_rows(request->path, request->rows);
    PyObject *ids = all.ids ? copy_ids(given) : NULL;
    Py_ssize_t count = ids ? PyArray_SIZE((PyArrayObject *)ids) : 0, i = 0;
    PyObject *numbers = ids ? vector(count, NPY_INT64) : NULL;
    for (; numbers && i < count && (uint64_t)DATA(int64_t, ids)[i] < (uint64_t)all.count; i++)
        DATA(int64_t, numbers)[i] = all.numbers[DATA(int64_t, ids)[i]];
    bool is_usual = numbers && i == count;
    if (is_usual)
        Py_SETREF(request->rows,
                  PyObject_CallFunctionObjArgs(request->path->Rows, ids, numbers, numbers, NULL));
    Py_XDECREF(ids);
    Py_XDECREF(numbers);
    return PyErr_Occurred() ? ERROR : is_usual ? USUAL : ODD;
}

static int compare_entries(const void *left, const void *right) {
    int64_t a = ((const Entry *)left)->row, b = ((const Entry *)right)->row;
    return (a > b) - (a < b);
}

static Verdict list_entries(Request *request, int op, PyObject *resetting) {
    Rows rows = read_rows(request->path, request->rows);
    if (!rows.ids) return ERROR;
    if (op <= STEP && resetting == Py_None && is_whole_pool(request->path, rows)) {
        request->count = request->steps = rows.count;
        request->op = (int8_t)op;
        return USUAL;
    }
    const npy_bool *resets = NULL;
    if (resetting != Py_None) {
        PyArrayObject *mask = (PyArrayObject *)resetting;
        if (op > STEP || !PyArray_CheckExact(resetting) || !PyArray_ISBOOL(mask) ||
            !PyArray_ISCARRAY_RO(mask) || PyArray_SIZE(mask) != rows.count)
            return ODD;
        resets = PyArray_DATA(mask);
    }
    Entry *entries = request->entries = PyMem_New(Entry, rows.count + 1);
    if (!entries) return PyErr_NoMemory(), ERROR;
    request->count = rows.count;
    bool is_ascending = true;
    for (Py_ssize_t i = 0; i < rows.count; i++) {
        bool is_reset = op == RESET || (resets && resets[i]);
        entries[i] = (Entry){rows.numbers[i], is_reset ? i - request->steps : request->steps++,
                             (int8_t)(is_reset ? RESET : op)};
        is_ascending &= !i || rows.numbers[i - 1] < rows.numbers[i];
    }
    if (is_ascending) return rows.count ? USUAL : ODD;
    qsort(entries, rows.count, sizeof(Entry), compare_entries);
    for (Py_ssize_t i = 1; i < rows.count; i++)
        if (entries[i - 1].row == entries[i].row) return ODD;
    return USUAL;
}

static Verdict read_seeds(Request *request, PyObject *seeds) {
    if (seeds == Py_None) return USUAL;
    if (!PyList_CheckExact(seeds)) return ODD;
    if (!(request->seeds = PyList_AsTuple(seeds))) return ERROR;
    if (PyTuple_GET_SIZE(request->seeds) != request->count - request->steps) return ODD;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(request->seeds); i++) {
        PyObject *seed = PyTuple_GET_ITEM(request->seeds, i);
        int overflow;
        if (seed != Py_None &&
            (!PyLong_CheckExact(seed) || PyLong_AsLongLongAndOverflow(seed, &overflow) < 0))
            return ODD;
    }
    return USUAL;
}

/* Whole numbers are checked as int64, before a cast can wrap them around. */
static Verdict convert_actions(Request *request, Py_ssize_t leaf, PyArrayObject *given) {
    const Column *column = &request->path->board.actions.at[leaf];
    int type = PyArray_TYPE(column->array);
    bool is_whole = request->path->checks[leaf].bounds != NULL;
    bool fits_int64 = PyArray_ISBOOL(given) || PyArray_ISSIGNED(given) ||
                      (PyArray_ISUNSIGNED(given) && PyArray_ITEMSIZE(given) < 8);
    bool is_usual = is_whole ? fits_int64
                             : (type == NPY_FLOAT || type == NPY_DOUBLE) &&
                                   (fits_int64 || PyArray_ISFLOAT(given));
    if (!is_usual || !has_row_shape(given, 1, column) || PyArray_DIM(given, 0) != request->steps)
        return ODD;
    int types[] = {is_whole ? NPY_INT64 : type, type};
    for (int i = 0; i < 2; i++) {
        given = (PyArrayObject *)PyArray_FromArray(given, PyArray_DescrFromType(types[i]),
                                                   NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST);
        if (!given) return ERROR;
        PyList_SetItem(request->actions, 2 * leaf + i, (PyObject *)given);
    }
    return USUAL;
}

static Verdict read_leaf(void *context, Py_ssize_t leaf, PyObject *value) {
    Request *request = context;
    if (PyArray_CheckExact(value)) return convert_actions(request, leaf, (PyArrayObject *)value);
    /* An action that is to be ignored may be anything, so no list of them is made an array here. */
    if (request->may_ignore_actions && (PyList_Check(value) || PyTuple_Check(value))) return ODD;
    PyObject *array = PyObject_CallOneArg(request->path->checks[leaf].as_array, value);
    Verdict verdict = !array                      ? ERROR
                      : PyArray_CheckExact(array) ? read_leaf(request, leaf, array)
                                                  : ODD;
    Py_XDECREF(array);
    return verdict;
}

static Verdict read_actions(Request *request, int op, PyObject *actions) {
    HotPath *path = request->path;
    if (op == RESET) return USUAL;
    if (path->board.has_pickled_actions) return ODD;
    request->may_ignore_actions = op == STEP_OR_RESET;
    if (!(request->actions = list_of_none(2 * path->board.actions.count))) return ERROR;
    return visit_leaves(path->board.action_tree, actions, read_leaf, request, &(Py_ssize_t){0});
}

/* Under the lock */

static bool are_legal(const Request *request, Py_ssize_t leaf, Py_ssize_t place, Py_ssize_t count) {
    const ActionCheck *check = &request->path->checks[leaf];
    PyArrayObject *array = (PyArrayObject *)PyList_GET_ITEM(request->actions, 2 * leaf);
    const Column *column = &request->path->board.actions.at[leaf];
    npy_intp size = column->row_bytes / PyArray_ITEMSIZE(column->array), start = place * size;
    npy_intp stop = start + count * size;
    int legal = true;
    if (check->bounds && check->pairs == 1) {
        /* By the signs of the differences, for which every processor has vector instructions. */
        const uint64_t *values = DATA(uint64_t, array), low = check->bounds[0],
                       high = check->bounds[1];
        uint64_t signs = 0;
        for (npy_intp i = start; i < stop; i++) signs |= (values[i] - low) | (high - values[i]);
        bool is_unbounded = check->bounds[0] == INT64_MIN && check->bounds[1] == INT64_MAX;
        legal = is_unbounded || (!(signs >> 63) && check->bounds[0] <= check->bounds[1]);
    } else if (check->bounds) {
        for (npy_intp i = start; i < stop; i++) {
            const int64_t *pair = check->bounds + 2 * (i % size), value = DATA(int64_t, array)[i];
            legal &= pair[0] <= value && value <= pair[1];
        }
    } else if (PyArray_TYPE(array) == NPY_FLOAT) {
        for (npy_intp i = start; i < stop; i++) legal &= !isnan(DATA(float, array)[i]);
    } else {
        for (npy_intp i = start; i < stop; i++) legal &= !isnan(DATA(double, array)[i]);
    }
    return legal;
}

static bool can_all_step(const Request *request) {
    const int8_t *states = request->path->states;
    for (Py_ssize_t leaf = 0; leaf < request->path->board.actions.count; leaf++)
        if (!are_legal(request, leaf, 0, request->count)) return false;
    return states[0] == IDLE && all_alike(states, sizeof *states, request->count);
}

static Verdict check_entries(Request *request) {
    HotPath *path = request->path;
    bool any_lost = PyDict_Size(path->lost), any_seeded = PyDict_Size(path->next_seeds);
    for (Py_ssize_t i = 0; path->journal.counts && i < request->count; i++)
        if (!can_be_noted(&path->journal, request->entries ? request->entries[i].row : i))
            return ODD;
    if (!request->entries) return !any_lost && can_all_step(request) ? USUAL : ODD;
    for (Entry *entry = request->entries; entry < request->entries + request->count; entry++) {
        int8_t state = path->states[entry->row];
        if (entry->op == STEP_OR_RESET) entry->op = state == ENDED ? RESET : STEP;
        if (state > (entry->op == RESET ? ENDED : IDLE)) return ODD;
        if (any_lost && is_among(path->lost, entry->row)) return ODD;
        if (any_seeded && entry->op == RESET && is_among(path->next_seeds, entry->row)) return ODD;
        for (Py_ssize_t leaf = 0; entry->op != RESET && leaf < path->board.actions.count; leaf++)
            if (!are_legal(request, leaf, entry->place, 1)) return ODD;
    }
    return USUAL;
}

static PyObject *seed_of(const Request *request, const Entry *entry) {
    return request->seeds ? PyTuple_GET_ITEM(request->seeds, entry->place) : Py_None;
}

static int64_t packed_seed(const Request *request, const Entry *entry) {
    PyObject *seed = entry->op == RESET ? seed_of(request, entry) : Py_None;
    return seed == Py_None ? NO_SEED : PyLong_AsLongLong(seed);
}

static void enter(const Request *request, const Entry *entry) {
    HotPath *path = request->path;
    int64_t row = entry->row;
    path->states[row] = BUSY;
    path->ops[row] = entry->op;
    path->tickets[row] = request->ticket;
    path->owners[row] = request->owner;
    if (entry->op == RESET) Py_SETREF(path->seeds[row], Py_NewRef(seed_of(request, entry)));
    for (Py_ssize_t leaf = 0; entry->op != RESET && leaf < path->board.actions.count; leaf++) {
        const Column *column = &path->board.actions.at[leaf];
        const char *given = DATA(char, PyList_GET_ITEM(request->actions, 2 * leaf + 1));
        memcpy(row_of(column, row), given + entry->place * column->row_bytes, column->row_bytes);
    }
    if (path->journal.counts) note(path, row, packed_seed(request, entry));
}

/* As `enter` and `pack`, for all of a worker's rows. */
static int64_t *enter_block(const Request *request, Py_ssize_t worker, int64_t *end) {
    HotPath *path = request->path;
    int64_t first = path->starts[worker], count = path->starts[worker + 1] - first;
    memset(path->states + first, BUSY, count);
    memset(path->ops + first, request->op, count);
    fill(path->tickets + first, request->ticket, count);
    fill(path->owners + first, request->owner, count);
    for (Py_ssize_t leaf = 0; leaf < path->board.actions.count; leaf++) {
        const Column *column = &path->board.actions.at[leaf];
        const char *given = DATA(char, PyList_GET_ITEM(request->actions, 2 * leaf + 1));
        memcpy(row_of(column, first), given + first * column->row_bytes, count * column->row_bytes);
    }
    for (int64_t row = first; path->journal.counts && row < first + count; row++)
        note(path, row, NO_SEED);
    WorkHead head = {8 - (int64_t)sizeof head, request->ticket, request->op, request->eager, false};
    memcpy(end, &head, sizeof head);
    return end + sizeof head / 8;
}

/* Pack one worker's resets, or its steps, at `end`. Return the new end. */
static int64_t *pack(const Request *request, const Entry *from, const Entry *to, Py_ssize_t worker,
                     bool resets, int64_t *end) {
    const int64_t *starts = request->path->starts + worker;
    WorkHead head = {
        .ticket = request->ticket, .eager = request->eager, .seeded = resets && request->seeds};
    int64_t *rows = end + sizeof(WorkHead) / 8, count = 0;
    for (const Entry *entry = from; entry < to; entry++)
        if ((entry->op == RESET) == resets) {
            head.op = entry->op;
            rows[count++] = entry->row - starts[0];
        }
    if (!count) return end;
    for (const Entry *entry = from; head.seeded && entry < to; entry++)
        if (entry->op == RESET) rows[count++] = packed_seed(request, entry);
    if (!head.seeded && count == starts[1] - starts[0]) count = 0;
    head.negative_size = 8 - (int64_t)sizeof(WorkHead) - 8 * count;
    memcpy(end, &head, sizeof head);
    return rows + count;
}

static bool queue(PyObject *outbox, const void *data, Py_ssize_t size) {
    PyObject *bytes = PyBytes_FromStringAndSize(data, size);
    PyObject *result = bytes ? PyObject_CallMethodOneArg(outbox, name_append, bytes) : NULL;
    Py_XDECREF(bytes);
    Py_XDECREF(result);
    return result != NULL;
}

/* Hand the parcel to a worker that is awake. Return whether it was. */
static bool fill_slot(Request *request, const Parcel *parcel) {
    Slot *slot = parcel->slot;
    size_t size = (parcel->end - parcel->start) * 8;
    if (size > sizeof slot->data || slot->pipe_written || slot->state != SLOT_OPEN) return false;
    memcpy(slot->data, parcel->start, slot->size = size);
    slot->filled_at = monotonic();
    uint8_t core = (uint8_t)slot->core;
    request->found_all_awake &= !(request->cores[core / 64] >> core % 64 & 1);
    request->cores[core / 64] |= (uint64_t)1 << core % 64;
    return move_slot(slot, SLOT_OPEN, SLOT_FULL);
}

/* Needs no GIL. */
static void write_to_pipe(Parcel *parcel) {
    Py_ssize_t size = (parcel->end - parcel->start) * 8;
    parcel->written = write_what_fits(parcel->pipe, parcel->start, size);
    parcel->slot->pipe_written = true;
}

/* As `Link.outbox` says. What is left there is for `Supervisor.flush`. */
static Verdict queue_rest(HotPath *path, const Parcel *parcel) {
    const int64_t *start = parcel->start, *end = parcel->end;
    Py_ssize_t left = (end - start) * 8 - parcel->written;
    if (!left) return USUAL;
    PyObject *outbox = get(PyList_GET_ITEM(path->links, parcel->worker), path->link_outbox);
    if (!outbox) return ERROR;
    if (parcel->pipe >= 0) queue(outbox, (const char *)end - left, left);
    while (parcel->pipe < 0 && start < end && queue(outbox, start + 1, -start[0]))
        start += 1 - start[0] / 8;
    PyObject *key = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(parcel->worker);
    if (key) PySet_Add(path->backlogged, key);
    Py_XDECREF(key);
    Py_DECREF(outbox);
    return PyErr_Occurred() ? ERROR : USUAL;
}

/* Fill in the pipe and the slot, if the link has them. Return whether they may be used now. */
static bool find_pipe(HotPath *path, Parcel *parcel) {
    PyObject *link = PyList_GET_ITEM(path->links, parcel->worker);
    if (!PyObject_TypeCheck(link, PyDescr_TYPE(path->link_pipe))) return false;
    PyObject *outbox = get(link, path->link_outbox);
    PyObject *view = outbox ? get(link, path->link_slot) : NULL;
    if (view) {
        parcel->slot = PyMemoryView_GET_BUFFER(view)->buf;
        parcel->pipe = (Descriptor)int_at(link, path->link_pipe);
    }
    bool is_free = view && !PyObject_Length(outbox);
    Py_XDECREF(outbox);
    Py_XDECREF(view);
    return is_free;
}

static Verdict deliver(Request *request, Py_ssize_t worker, const int64_t *start,
                       const int64_t *end) {
    Parcel parcel = {worker, start, end, .pipe = -1};
    bool is_free = find_pipe(request->path, &parcel);
    if (PyErr_Occurred()) return ERROR;
    if (is_free && fill_slot(request, &parcel)) return USUAL;
    request->found_all_awake = false;
    if (!is_free) return queue_rest(request->path, &parcel);
    if (request->parcel_count < WOKEN_WITH_THE_GIL) write_to_pipe(&parcel);
    request->parcels[request->parcel_count++] = parcel;
    return USUAL;
}

static Verdict finish_parcels(Request *request) {
    if (request->parcel_count > WOKEN_WITH_THE_GIL) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = WOKEN_WITH_THE_GIL; i < request->parcel_count; i++)
            write_to_pipe(&request->parcels[i]);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < request->parcel_count; i++)
        if (queue_rest(request->path, &request->parcels[i]) == ERROR) return ERROR;
    return USUAL;
}

/* Each worker is sent its rows as soon as they are entered. None is lost, so each has a link. */
static Verdict enter_and_send(Request *request) {
    HotPath *path = request->path;
    Py_ssize_t workers = path->board.alarm.workers, most = Py_MIN(workers, request->count);
    Py_ssize_t cells = 2 * (most * sizeof(WorkHead) / 8 + (request->entries ? request->count : 0));
    request->parcels = PyMem_Malloc(most * sizeof(Parcel) + cells * sizeof(int64_t));
    PyObject *ticket = request->parcels ? PyIter_Next(path->numbers) : PyErr_NoMemory();
    if (!ticket) return ERROR;
    request->ticket = PyLong_AsLongLong(ticket);
    Py_DECREF(ticket);
    Verdict verdict = USUAL;
    int64_t *end = (int64_t *)(request->parcels + most);
    const Entry *from = request->entries, *last = from ? from + request->count : NULL;
    for (Py_ssize_t worker = 0; verdict == USUAL && worker < workers; worker++) {
        int64_t *start = end;
        if (from) {
            const Entry *to = from;
            for (; to < last && to->row < path->starts[worker + 1]; to++) enter(request, to);
            if (to == from) continue;
            end = pack(request, from, to, worker, true, end);
            end = pack(request, from, to, worker, false, end);
            from = to;
        } else {
            end = enter_block(request, worker, end);
        }
        verdict = deliver(request, worker, start, end);
    }
    atomic_store_explicit(&path->workers_are_awake, request->found_all_awake, memory_order_relaxed);
    return verdict == USUAL ? finish_parcels(request) : verdict;
}

static Verdict try_post(Request *request, PyObject *const *args) {
    PyObject *scope = args[0], *ids = args[1], *actions = args[3], *resetting = args[4];
    PyObject *seeds = args[5], *options = args[6];
    int op = (int)PyLong_AsLong(args[2]);
    request->owner = PyLong_AsLongLong(args[7]);
    request->eager = args[8] == Py_True;
    if (PyErr_Occurred()) return ERROR;
    if (options != Py_None || (op == STEP_OR_RESET && seeds != Py_None) ||
        !is_at(scope, request->path->scope_closed, Py_False))
        return ODD;
    Verdict verdict;
    if ((verdict = select_rows(request, scope, ids)) != USUAL ||
        (verdict = list_entries(request, op, resetting)) != USUAL ||
        (verdict = read_seeds(request, seeds)) != USUAL ||
        (verdict = read_actions(request, op, actions)) != USUAL ||
        (verdict = lock(request->path)) != USUAL)
        return verdict;
    if ((verdict = check_entries(request)) == USUAL) verdict = enter_and_send(request);
    unlock(request->path);
    return verdict;
}

static PyObject *post(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Request request = {.path = (HotPath *)self, .found_all_awake = true};
    PyObject *memory = count == 9 ? hold_memory(request.path) : NULL;
    Verdict verdict = memory ? try_post(&request, args) : ODD;
    PyMem_Free(request.entries);
    PyMem_Free(request.parcels);
    Py_XDECREF(request.seeds);
    Py_XDECREF(request.actions);
    Py_XDECREF(memory);
    if (verdict == USUAL) return request.rows;
    Py_XDECREF(request.rows);
    return PyErr_Occurred() ? NULL
                            : PyObject_Vectorcall(request.path->general_post, args, count, NULL);
}
