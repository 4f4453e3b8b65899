/* A worker's hot path, for the usual case. stepper.py is the general path.
 *
 * It calls the envs and writes their usual results. Each odd result, and each exception, goes to
 * the general path. One thread at a time uses an instance.
 */
#include "native/rows.h"

static PyObject *stepper_step(PyObject *object, PyObject *args) {
    Stepper *self = (Stepper *)object;
    if (self->board.has_pickled_actions) return PyObject_CallObject(self->general_step, args);
    PyObject *given, *unused;
    long long ticket;
    int op, eager;
    if (!PyArg_ParseTuple(args, "O(LipOOO)", &given, &ticket, &op, &eager, &unused, &unused,
                          &unused))
        return NULL;
    PyObject *listed = PySequence_List(given);
    if (!listed) return NULL;
    Py_ssize_t count = PyList_GET_SIZE(listed);
    int64_t *rows = PyMem_New(int64_t, count + 1);
    if (!rows) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        rows[i] = PyLong_AsLongLong(PyList_GET_ITEM(listed, i));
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
    if (atomic_exchange(&inbox->slot->pipe_written, false) && has_input(inbox->descriptor))
        return false;
    atomic_store_explicit(&inbox->slot->core, current_core(), memory_order_relaxed);
    inbox->slot->state = SLOT_OPEN;
    return true;
}

/* Report the last rows only now, so that the caller finds the slot open. Needs no GIL. */
static Py_ssize_t report_and_receive(Stepper *self, Inbox *inbox) {
    Slot *slot = inbox->slot;
    bool is_open = open_slot(inbox);
    report(self);
    double until = monotonic() + inbox->awake_seconds;
    while (is_open && slot->state == SLOT_OPEN && !slot->pipe_written && monotonic() < until)
        yield_core();
    if (atomic_exchange(&slot->state, SLOT_CLOSED) == SLOT_FULL) {
        double now = monotonic();
        note_delay(&inbox->backoff, now, now - slot->filled_at);
        memcpy(self->received, slot->data, slot->size);
        return slot->size;
    }
    /* One slice at most, since a signal that came while we were awake will not wake us. */
    Py_ssize_t size = read_in_time(inbox->descriptor, self->received, READ_BYTES, LONGEST_SLEEP_MS);
    slot->pipe_written = true; /* There may be more. */
    inbox->came_soon = monotonic() < until;
    return size;
}

/* Carry out the packed work with which `received` begins, and count its bytes in `done`. */
static Verdict serve_received(Stepper *self, PyObject *take_up, Py_ssize_t size,
                              Py_ssize_t *done) {
    Verdict verdict = USUAL;
    while (verdict == USUAL && *done < size) {
        const WorkHead *work = (const WorkHead *)((char *)self->received + *done);
        if (self->board.has_pickled_actions || size - *done < (Py_ssize_t)sizeof(WorkHead) ||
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
            Py_ssize_t count = (8 - work->negative_size - (Py_ssize_t)sizeof(WorkHead)) / 8;
            verdict = serve_rows(self, work, count ? (const int64_t *)(work + 1) : NULL,
                                 count ? count : self->board.count);
        }
    }
    return verdict;
}

static PyObject *serve(Stepper *self, PyObject *take_up) {
    while (!PyErr_CheckSignals()) {
        Py_ssize_t size, done = 0;
        Py_BEGIN_ALLOW_THREADS
        size = report_and_receive(self, &self->inbox);
        Py_END_ALLOW_THREADS
        if (size == NO_INPUT_YET) continue;
        if (size < 0) return raise_system_error((int)-size);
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
        Parts parts = {given, self->kept};
        READ_INT(&self->inbox, descriptor), READ_FLOAT(&self->inbox, awake_seconds);
        self->inbox.slot = data_part(parts, "slot", sizeof(int64_t));
        if (PyErr_Occurred() || PyList_Append(self->kept, given)) return NULL;
        self->given_inbox = given;
    }
    self->inbox.slot->pipe_written = true; /* Python may have read some of it meanwhile. */
    PyObject *rest = serve(self, take_up);
    report(self);
    return rest;
}

/* The type */

static void read_parts(Stepper *self, Parts parts) {
    read_board(&self->board, parts);
    read_writer(&self->writer, parts);
    READ(self, members), READ_FLOAT(self, report_every), READ_DATA(self, is_fork);
    READ(self, general_step), READ(self, record_step), READ(self, record_reset);
    READ(self, write_info), READ(self, answer), READ(self, fail), READ(self, record_format);
    if (!PyErr_Occurred()) self->formats = keep(parts, list_of_none(FORMATS));
}

static PyObject *stepper_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *record;
    if (!PyArg_ParseTuple(args, "O", &record)) return NULL;
    Stepper *self = (Stepper *)type->tp_alloc(type, 0);
    if (self && (self->kept = PyList_New(0))) read_parts(self, (Parts){record, self->kept});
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
    free_board(&self->board);
    Py_XDECREF(self->kept);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"serve", stepper_serve, METH_VARARGS, NULL},
    {"step", stepper_step, METH_VARARGS, NULL},
    {0},
};

static PyTypeObject type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "stepwell._engines.python._stepper.Stepper",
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
