/* A worker's hot path: the native twin of stepper.py.
 *
 * It calls the envs and writes their usual results. Each odd result, and each exception, goes to
 * the Python twin. One thread at a time uses an instance.
 */
#include "stepwell/_transport/native.h"

enum { DOING, ROW, SINCE, TICKET, STOP };              /* The cells of status.py, */
enum { WAITING = 1, STEPPING = 4, AUTORESETTING = 5 }; /* and values of the first. */
enum { READ_BYTES = 65536, MOST_KEYS = 64, FORMATS = 8 };

typedef struct {
    int descriptor;
    Slot *slot;
    double awake_seconds;
    Backoff backoff;
    bool came_soon;
} Inbox;

typedef struct {
    PyObject_HEAD
    PyObject *kept;
    PyObject *members, *answer_by_message, *obs_tree, *action_tree;
    PyObject *record_step, *record_reset, *write_info, *answer, *fail, *twin_step, *record_format;
    PyObject *formats; /* The latest few, each as (keys and types, header, sizes). */
    unsigned next_format;
    bool has_pickled_actions, has_pickled_obs;

    Py_ssize_t count;
    Columns actions;
    Frame now, final;
    Column rewards;
    npy_bool *terminated, *truncated;
    double *step_seconds, *reset_seconds, *answered_at;
    Mark *answered;

    volatile double *status;
    Alarm alarm;
    int bell, index;
    double report_every;
    int64_t unreported;

    PyObject *given_inbox;
    Inbox inbox;
    int64_t received[READ_BYTES / sizeof(int64_t)];
} Stepper;

static PyObject *name_step, *name_reset;

/* Actions */

static PyObject *read_action(Stepper *self, PyObject *tree, int64_t row, Py_ssize_t *leaf) {
    if (tree == Py_None) {
        const Column *column = &self->actions.at[(*leaf)++];
        PyArray_Descr *dtype = PyArray_DESCR(column->array);
        int axes = PyArray_NDIM(column->array) - 1;
        if (!axes) return PyArray_Scalar(row_of(column, row), dtype, NULL);
        Py_INCREF(dtype);
        PyObject *array = PyArray_SimpleNewFromDescr(axes, PyArray_DIMS(column->array) + 1, dtype);
        if (array)
            memcpy(PyArray_DATA((PyArrayObject *)array), row_of(column, row), column->row_bytes);
        return array;
    }
    if (PyTuple_CheckExact(tree)) {
        PyObject *parts = PyTuple_New(PyTuple_GET_SIZE(tree));
        for (Py_ssize_t i = 0; parts && i < PyTuple_GET_SIZE(tree); i++) {
            PyObject *part = read_action(self, PyTuple_GET_ITEM(tree, i), row, leaf);
            PyTuple_SET_ITEM(parts, i, part);
            if (!part) Py_CLEAR(parts);
        }
        return parts;
    }
    PyObject *parts = PyDict_New(), *key, *branch;
    for (Py_ssize_t at = 0; parts && PyDict_Next(tree, &at, &key, &branch);) {
        PyObject *part = read_action(self, branch, row, leaf);
        if (!part || PyDict_SetItem(parts, key, part)) Py_CLEAR(parts);
        Py_XDECREF(part);
    }
    return parts;
}

/* Observations */

typedef struct {
    const Frame *frame;
    int64_t row;
} Target;

static Verdict write_array(const Column *column, char *target, PyArrayObject *array) {
    PyArray_Descr *dtype = PyArray_DESCR(column->array);
    if (!has_row_shape(array, 0, column)) return ODD;
    bool is_alike =
        PyArray_DESCR(array) == dtype || PyArray_EquivTypes(PyArray_DESCR(array), dtype);
    if (is_alike && PyArray_IS_C_CONTIGUOUS(array)) {
        memcpy(target, PyArray_DATA(array), column->row_bytes);
        return USUAL;
    }
    bool is_real = PyArray_ISBOOL(array) || PyArray_ISINTEGER(array) || PyArray_ISFLOAT(array);
    if (!is_alike && !(is_real && PyDataType_ISFLOAT(dtype))) return ODD;
    Py_INCREF(dtype);
    PyObject *view =
        PyArray_NewFromDescr(&PyArray_Type, dtype, PyArray_NDIM(array), PyArray_DIMS(array), NULL,
                             target, NPY_ARRAY_CARRAY, NULL);
    int failed = !view || PyArray_CopyInto((PyArrayObject *)view, array);
    Py_XDECREF(view);
    return failed ? ERROR : USUAL;
}

static Verdict write_leaf(void *context, Py_ssize_t leaf, PyObject *value) {
    const Target *to = context;
    const Column *column = &to->frame->leaves.at[leaf];
    char *target = row_of(column, to->row);
    if (PyArray_CheckExact(value)) return write_array(column, target, (PyArrayObject *)value);
    if (PyArray_NDIM(column->array) > 1) return ODD;
    if (Py_TYPE(value) == PyArray_DESCR(column->array)->typeobj) {
        PyArray_ScalarAsCtype(value, target);
        return USUAL;
    }
    if (!PyLong_CheckExact(value) || PyArray_TYPE(column->array) != NPY_INT64) return ODD;
    int overflow;
    *(int64_t *)target = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? ODD : USUAL;
}

/* Infos, as the records of pickling.py */

/* `items` are the keys and then the values. The format is borrowed, and None if there is none. */
static PyObject *find_format(Stepper *self, PyObject **items, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < FORMATS; i++) {
        PyObject *format = PyList_GET_ITEM(self->formats, i);
        if (format == Py_None) break;
        PyObject *known = PyTuple_GET_ITEM(format, 0);
        bool matches = PyTuple_GET_SIZE(known) == 2 * count;
        for (Py_ssize_t k = 0; matches && k < count; k++) {
            PyObject *key = PyTuple_GET_ITEM(known, k);
            matches = (key == items[k] || !PyUnicode_Compare(key, items[k])) &&
                      PyTuple_GET_ITEM(known, count + k) == (PyObject *)Py_TYPE(items[count + k]);
        }
        if (matches) return format;
    }
    PyObject *known = PyTuple_New(2 * count);
    if (!known) return NULL;
    for (Py_ssize_t k = 0; k < 2 * count; k++)
        PyTuple_SET_ITEM(known, k, Py_NewRef(k < count ? items[k] : (PyObject *)Py_TYPE(items[k])));
    PyObject *record = PyObject_CallObject(self->record_format, known), *format = record;
    if (record && record != Py_None) {
        format = Py_BuildValue("ONN", known, PyObject_GetAttrString(record, "header"),
                               PyObject_GetAttrString(record, "sizes"));
        if (format) PyList_SetItem(self->formats, self->next_format++ % FORMATS, format);
    }
    Py_XDECREF(record);
    Py_DECREF(known);
    return format;
}

static Verdict write_values(Stepper *self, const Target *to, PyObject **items, Py_ssize_t count) {
    PyObject *format = find_format(self, items, count);
    if (!format || format == Py_None) return format ? ODD : ERROR;
    PyObject *header = PyTuple_GET_ITEM(format, 1);
    const char *sizes = PyBytes_AS_STRING(PyTuple_GET_ITEM(format, 2));
    Py_ssize_t size = PyBytes_GET_SIZE(header);
    if (size + 8 * count > to->frame->info_data.row_bytes) return ODD;
    char *slot = memcpy(row_of(&to->frame->info_data, to->row), PyBytes_AS_STRING(header), size);
    for (Py_ssize_t k = 0; k < count; size += sizes[k++]) {
        PyObject *value = items[count + k];
        if (PyFloat_Check(value)) {
            memcpy(slot + size, &(double){PyFloat_AS_DOUBLE(value)}, 8);
        } else if (PyBool_Check(value)) {
            slot[size] = value == Py_True;
        } else if (PyLong_Check(value)) {
            int overflow;
            memcpy(slot + size, &(int64_t){PyLong_AsLongLongAndOverflow(value, &overflow)}, 8);
            if (overflow) return ODD;
        } else {
            PyArray_ScalarAsCtype(value, slot + size);
        }
    }
    to->frame->info_sizes[to->row] = (int32_t)size;
    return USUAL;
}

static Verdict write_record(Stepper *self, const Target *to, PyObject *info) {
    if (!PyDict_CheckExact(info)) return ODD;
    if (!PyDict_Size(info)) {
        to->frame->info_sizes[to->row] = 0;
        return USUAL;
    }
    PyObject *own = PyDict_Copy(info), *items[2 * MOST_KEYS]; /* No thread can change this one. */
    if (!own) return ERROR;
    Py_ssize_t count = PyDict_GET_SIZE(own), at = 0;
    Verdict verdict = count <= MOST_KEYS ? USUAL : ODD;
    for (Py_ssize_t k = 0; verdict == USUAL && k < count; k++) {
        PyDict_Next(own, &at, &items[k], &items[count + k]);
        PyObject *value = items[count + k];
        bool is_number =
            PyFloat_Check(value) || PyLong_Check(value) || PyArray_IsScalar(value, Generic);
        if (!PyUnicode_CheckExact(items[k]) || !is_number) verdict = ODD;
    }
    if (verdict == USUAL) verdict = write_values(self, to, items, count);
    Py_DECREF(own);
    return verdict;
}

/* Results */

/* For a call whose result is of no use. */
static Verdict called(PyObject *result) {
    Py_XDECREF(result);
    return result ? USUAL : ERROR;
}

static Verdict write_frame(Stepper *self, const Frame *frame, int64_t row, PyObject *obs,
                           PyObject *info) {
    if (self->has_pickled_obs) return ODD;
    Target to = {frame, row};
    Verdict verdict = visit_leaves(self->obs_tree, obs, write_leaf, &to, &(Py_ssize_t){0});
    if (verdict != USUAL || (verdict = write_record(self, &to, info)) != ODD) return verdict;
    return called(
        PyObject_CallFunction(self->write_info, "OLO", frame->infos, (long long)row, info));
}

static bool read_reward(PyObject *value, double *reward) {
    int overflow = 0;
    if (PyFloat_CheckExact(value) || Py_IS_TYPE(value, &PyDoubleArrType_Type))
        *reward = PyFloat_AS_DOUBLE(value);
    else if (Py_IS_TYPE(value, &PyFloatArrType_Type))
        *reward = PyArrayScalar_VAL(value, Float);
    else if (PyLong_CheckExact(value))
        *reward = (double)PyLong_AsLongLongAndOverflow(value, &overflow);
    else
        return false;
    return !overflow;
}

static bool read_flag(PyObject *value, npy_bool *flag) {
    *flag = value == Py_True || value == PyArrayScalar_True;
    return *flag || value == Py_False || value == PyArrayScalar_False;
}

static Verdict write_step(Stepper *self, int64_t row, PyObject *result, bool autoreset) {
    if (!PyTuple_CheckExact(result) || PyTuple_GET_SIZE(result) != 5) return ODD;
    PyObject **parts = &PyTuple_GET_ITEM(result, 0);
    if (PyArray_NDIM(self->rewards.array) > 1 ||
        !read_reward(parts[1], (double *)row_of(&self->rewards, row)) ||
        !read_flag(parts[2], &self->terminated[row]) || !read_flag(parts[3], &self->truncated[row]))
        return ODD;
    bool needs_reset = autoreset && (self->terminated[row] || self->truncated[row]);
    return write_frame(self, needs_reset ? &self->final : &self->now, row, parts[0], parts[4]);
}

static Verdict write_reset(Stepper *self, int64_t row, PyObject *result) {
    if (!PyTuple_CheckExact(result) || PyTuple_GET_SIZE(result) != 2) return ODD;
    return write_frame(self, &self->now, row, PyTuple_GET_ITEM(result, 0),
                       PyTuple_GET_ITEM(result, 1));
}

/* Rows. `now` is the latest reading of the clock, which one call's end shares with the next. */

static void begin(Stepper *self, int doing, int64_t row, double now) {
    self->status[SINCE] = now;
    self->status[ROW] = (double)row;
    atomic_thread_fence(memory_order_release);
    self->status[DOING] = doing;
}

/* For a call to the twin, after which the clock is read again. */
static Verdict handed_over(PyObject *result, double *now) {
    *now = monotonic();
    return called(result);
}

static Verdict step_env(Stepper *self, PyObject *member, int64_t row, bool autoreset, double *now) {
    double started = *now;
    PyObject *action = read_action(self, self->action_tree, row, &(Py_ssize_t){0});
    PyObject *result = action ? PyObject_CallMethodOneArg(member, name_step, action) : NULL;
    Py_XDECREF(action);
    Verdict verdict = result ? write_step(self, row, result, autoreset) : ERROR;
    if (verdict == ODD)
        verdict =
            handed_over(PyObject_CallFunction(self->record_step, "LOOd", (long long)row, result,
                                              autoreset ? Py_True : Py_False, started),
                        now);
    else if (verdict == USUAL)
        self->step_seconds[row] += (*now = monotonic()) - started;
    Py_XDECREF(result);
    return verdict;
}

static Verdict reset_env(Stepper *self, PyObject *member, int64_t row, double *now) {
    double started = *now;
    PyObject *result = PyObject_CallMethodNoArgs(member, name_reset);
    Verdict verdict = result ? write_reset(self, row, result) : ERROR;
    if (verdict == ODD)
        verdict = handed_over(
            PyObject_CallFunction(self->record_reset, "LOd", (long long)row, result, started), now);
    else if (verdict == USUAL)
        self->reset_seconds[row] += (*now = monotonic()) - started;
    Py_XDECREF(result);
    return verdict;
}

/* Give the exception that is set to the twin, which raises it again unless it is the env's. */
static Verdict fail(Stepper *self, PyObject *row, double *now) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Verdict verdict = handed_over(PyObject_CallFunctionObjArgs(self->fail, row, error, NULL), now);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return verdict;
}

static Verdict serve_row(Stepper *self, int64_t row, const WorkHead *work, double *now) {
    bool autoreset = work->op == STEP_WITH_AUTORESET;
    PyObject *key = PyLong_FromLongLong(row);
    if (!key) return ERROR;
    begin(self, STEPPING, row, *now);
    PyObject *member = PyObject_GetItem(self->members, key);
    Verdict verdict = member ? step_env(self, member, row, autoreset, now) : ERROR;
    if (verdict == USUAL && autoreset && (self->terminated[row] || self->truncated[row])) {
        begin(self, AUTORESETTING, row, *now);
        verdict = reset_env(self, member, row, now);
    }
    if (verdict == ERROR) {
        verdict = fail(self, key, now);
    } else if (PySet_GET_SIZE(self->answer_by_message) &&
               PySet_Contains(self->answer_by_message, key)) {
        verdict = handed_over(PyObject_CallOneArg(self->answer, key), now);
    } else {
        self->answered_at[row] = *now;
        atomic_store_explicit(&self->answered[row], work->ticket, memory_order_release);
        self->unreported++;
    }
    Py_XDECREF(member);
    Py_DECREF(key);
    return verdict;
}

static void report(Stepper *self) {
    if (self->unreported && self->bell >= 0 &&
        alarm_count(&self->alarm, self->index, self->unreported)) {
        ssize_t written = write(self->bell, &(uint64_t){1}, 8);
        (void)written; /* A bell that is full is ringing already. */
    }
    self->unreported = 0;
}

/* `rows` is NULL for all. */
static Verdict serve_rows(Stepper *self, const WorkHead *work, const int64_t *rows,
                          Py_ssize_t count) {
    double now = monotonic(), next_report = now + self->report_every;
    Verdict verdict = USUAL;
    self->status[TICKET] = (double)work->ticket;
    for (Py_ssize_t i = 0; i < count && verdict == USUAL && !self->status[STOP]; i++) {
        int64_t row = rows ? rows[i] : i;
        if (row < 0 || row >= self->count) {
            PyErr_SetString(PyExc_IndexError, "the row is not this worker's");
            return ERROR;
        }
        verdict = serve_row(self, row, work, &now);
        if (work->eager && now >= next_report && i + 1 < count) {
            next_report = now + self->report_every;
            report(self);
        }
    }
    if (verdict == USUAL) self->status[DOING] = WAITING;
    return verdict;
}

static PyObject *stepper_step(PyObject *object, PyObject *args) {
    Stepper *self = (Stepper *)object;
    if (self->has_pickled_actions) return PyObject_CallObject(self->twin_step, args);
    PyObject *given, *unused;
    long long ticket;
    int op, eager;
    if (!PyArg_ParseTuple(args, "O(LipOOO)", &given, &ticket, &op, &eager, &unused, &unused,
                          &unused))
        return NULL;
    PyObject *listed = PySequence_Tuple(given);
    if (!listed) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(listed);
    int64_t *rows = PyMem_New(int64_t, count + 1);
    if (!rows) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        rows[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(listed, i));
    WorkHead work = {.ticket = ticket, .op = op, .eager = eager};
    Verdict verdict = PyErr_Occurred() ? ERROR : serve_rows(self, &work, rows, count);
    report(self);
    PyMem_Free(rows);
    Py_DECREF(listed);
    return verdict == ERROR ? NULL : Py_NewRef(Py_None);
}

/* Requests, as inbox.py waits for them */

static bool open_slot(const Inbox *inbox) {
    if (!inbox->came_soon || monotonic() < inbox->backoff.until) return false;
    struct pollfd pipe = {inbox->descriptor, POLLIN, 0};
    if (atomic_exchange(&inbox->slot->pipe_written, false) && poll(&pipe, 1, 0)) return false;
    atomic_store_explicit(&inbox->slot->core, current_core(), memory_order_relaxed);
    inbox->slot->state = SLOT_OPEN;
    return true;
}

/* Report the last rows only now, so that the caller finds the slot open. Needs no GIL. */
static ssize_t report_and_receive(Stepper *self, Inbox *inbox) {
    Slot *slot = inbox->slot;
    bool is_open = open_slot(inbox);
    report(self);
    double until = monotonic() + inbox->awake_seconds;
    while (is_open && slot->state == SLOT_OPEN && !slot->pipe_written && monotonic() < until)
        sched_yield();
    if (atomic_exchange(&slot->state, SLOT_CLOSED) == SLOT_FULL) {
        double now = monotonic();
        note_delay(&inbox->backoff, now, now - slot->filled_at);
        memcpy(self->received, slot->data, slot->size);
        return slot->size;
    }
    ssize_t size = read(inbox->descriptor, self->received, READ_BYTES);
    slot->pipe_written = true; /* There may be more. */
    inbox->came_soon = monotonic() < until;
    return size;
}

/* Carry out the packed work with which `received` begins, and count its bytes in `done`. */
static Verdict serve_received(Stepper *self, PyObject *take_up, ssize_t size, ssize_t *done) {
    Verdict verdict = USUAL;
    while (verdict == USUAL && *done < size) {
        const WorkHead *work = (const WorkHead *)((char *)self->received + *done);
        if (self->has_pickled_actions || size - *done < (ssize_t)sizeof(WorkHead) ||
            work->negative_size >= 0 || 8 - work->negative_size > size - *done)
            return ODD;
        *done += 8 - work->negative_size;
        report(self);
        if (work->op == RESET) {
            PyObject *is_done = PyObject_CallFunction(take_up, "y#", (const char *)&work->ticket,
                                                      (Py_ssize_t)-work->negative_size);
            verdict = !is_done ? ERROR : is_done == Py_True ? USUAL : ODD;
            Py_XDECREF(is_done);
        } else {
            Py_ssize_t count = (8 - work->negative_size - (ssize_t)sizeof(WorkHead)) / 8;
            verdict = serve_rows(self, work, count ? (const int64_t *)(work + 1) : NULL,
                                 count ? count : self->count);
        }
    }
    return verdict;
}

static PyObject *serve(Stepper *self, PyObject *take_up) {
    while (!PyErr_CheckSignals()) {
        ssize_t size, done = 0;
        Py_BEGIN_ALLOW_THREADS
        size = report_and_receive(self, &self->inbox);
        Py_END_ALLOW_THREADS
        if (size < 0 && errno == EINTR) continue;
        if (size < 0) return PyErr_SetFromErrno(PyExc_OSError);
        Verdict verdict = size ? serve_received(self, take_up, size, &done) : ODD;
        if (verdict == ERROR) break;
        if (verdict == USUAL) continue;
        if (size && done == size) Py_RETURN_NONE;
        return PyBytes_FromStringAndSize((char *)self->received + done, size - done);
    }
    return NULL;
}

static PyObject *stepper_serve(PyObject *object, PyObject *args) {
    Stepper *self = (Stepper *)object;
    PyObject *given, *take_up;
    if (!PyArg_ParseTuple(args, "OO", &given, &take_up)) return NULL;
    if (given != self->given_inbox) {
        self->inbox.descriptor = (int)find_number(self->kept, given, "descriptor");
        self->inbox.slot = find_data(self->kept, given, "slot");
        PyObject *seconds = find(self->kept, given, "awake_seconds");
        self->inbox.awake_seconds = seconds ? PyFloat_AsDouble(seconds) : 0.0;
        if (PyErr_Occurred() || PyList_Append(self->kept, given)) return NULL;
        self->given_inbox = given;
    }
    self->inbox.slot->pipe_written = true; /* Python may have read some of it meanwhile. */
    PyObject *rest = serve(self, take_up);
    report(self);
    return rest;
}

/* The type */

static void find_in_twin(Stepper *self, PyObject *twin) {
    PyObject *kept = self->kept;
    self->twin_step = find(kept, twin, "step");
    self->record_step = find(kept, twin, "record_step");
    self->record_reset = find(kept, twin, "record_reset");
    self->write_info = find(kept, twin, "recorder.write_info");
    self->fail = find(kept, twin, "fail");
    self->members = find(kept, twin, "roster.members");

    PyObject *writer = find(kept, twin, "writer");
    self->answer = find(kept, writer, "answer");
    self->answer_by_message = find(kept, writer, "answer_by_message");
    self->status = find_data(kept, writer, "status");
    self->alarm = find_alarm(kept, writer, "alarm");
    self->bell = (int)find_number(kept, writer, "bell");
    self->index = (int)find_number(kept, writer, "index");
    PyObject *report_every = find(kept, writer, "report_every");
    self->report_every = report_every ? PyFloat_AsDouble(report_every) : 0.0;

    PyObject *board = find(kept, writer, "board");
    self->obs_tree = find(kept, board, "observation_layout.tree");
    self->has_pickled_obs = find(kept, board, "observation_layout.has_pickled") == Py_True;
    self->action_tree = find(kept, board, "action_layout.tree");
    self->has_pickled_actions = find(kept, board, "action_layout.has_pickled") == Py_True;
    self->actions = find_columns(kept, board, "actions");
    self->now = find_frame(kept, board, "now");
    self->final = find_frame(kept, board, "final");
    self->rewards = column_of(find(kept, board, "rewards"));
    self->count = self->rewards.array ? PyArray_DIM(self->rewards.array, 0) : 0;
    self->terminated = find_data(kept, board, "terminated");
    self->truncated = find_data(kept, board, "truncated");
    self->step_seconds = find_data(kept, board, "step_seconds");
    self->reset_seconds = find_data(kept, board, "reset_seconds");
    self->answered_at = find_data(kept, board, "answered_at");
    self->answered = find_data(kept, board, "answered");
}

static PyObject *stepper_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *twin, *record_format;
    if (!PyArg_ParseTuple(args, "OO", &twin, &record_format)) return NULL;
    Stepper *self = (Stepper *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->record_format = record_format;
    if ((self->formats = PyList_New(FORMATS)))
        for (Py_ssize_t i = 0; i < FORMATS; i++)
            PyList_SET_ITEM(self->formats, i, Py_NewRef(Py_None));
    if ((self->kept = Py_BuildValue("[ON]", record_format, self->formats)))
        find_in_twin(self, twin);
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static int stepper_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Stepper *)self)->kept);
    return 0;
}

static void stepper_dealloc(PyObject *object) {
    Stepper *self = (Stepper *)object;
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->actions.at);
    PyMem_Free(self->now.leaves.at);
    PyMem_Free(self->final.leaves.at);
    Py_XDECREF(self->kept);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"serve", stepper_serve, METH_VARARGS, NULL},
    {"step", stepper_step, METH_VARARGS, NULL},
    {0},
};

static PyTypeObject type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "stepwell._engines._stepper.Stepper",
    .tp_basicsize = sizeof(Stepper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = stepper_new,
    .tp_traverse = stepper_traverse,
    .tp_dealloc = stepper_dealloc,
    .tp_methods = methods,
};

static PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_stepper", .m_size = -1};

PyMODINIT_FUNC PyInit__stepper(void) {
    name_step = PyUnicode_InternFromString("step");
    name_reset = PyUnicode_InternFromString("reset");
    return name_step && name_reset ? make_module(&module, &type) : NULL;
}
