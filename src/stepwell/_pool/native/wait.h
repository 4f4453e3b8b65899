/* `wait`: sleep until enough rows are ready, as the listener of waiting.py. */
#include "state.h"

typedef struct {
    Rows rows;
    int64_t owner, wanted, news;
    double deadline;
    struct pollfd *watched; /* The bell, and then the workers' descriptors. */
    Py_ssize_t watching;
    int milliseconds;
} Wait;

typedef enum { HAS_ROWS, NEEDS_A_LOOK, GOES_ON, LISTENS, CHECKS_FOR_MESSAGES, FOLLOWS, RAISES } Next;

static Next copy_watched(HotPath *self, Wait *wait, Next next) {
    PyObject *pairs = PyObject_GetAttr(self->supervisor, names.watched);
    if (!pairs) return RAISES;
    wait->watching = 1 + PyList_GET_SIZE(pairs);
    PyMem_Free(wait->watched);
    if (!(wait->watched = PyMem_New(struct pollfd, wait->watching))) PyErr_NoMemory();
    for (Py_ssize_t i = 0; wait->watched && i < wait->watching; i++) {
        PyObject *pair = i ? PyList_GET_ITEM(pairs, i - 1) : NULL;
        wait->watched[i].fd = pair ? (int)PyLong_AsLong(PyTuple_GET_ITEM(pair, 0)) : self->bell;
        wait->watched[i].events = pair ? (short)PyLong_AsLong(PyTuple_GET_ITEM(pair, 1)) : POLLIN;
    }
    Py_DECREF(pairs);
    return PyErr_Occurred() ? RAISES : next;
}

/* Under the lock. */
static Next look(HotPath *self, Wait *wait) {
    double now = monotonic(), next_patrol = float_at(self->supervisor, names.next_patrol);
    if (now >= next_patrol || wait->news != int_at(self->waiters, names.news) || PySet_Size(self->backlogged))
        return NEEDS_A_LOOK;
    int64_t total = alarm_total(&self->alarm), lacking = wait->wanted;
    for (Py_ssize_t i = 0; i < wait->rows.count && lacking > 0; i++)
        lacking -= is_ready(self, wait->rows.numbers[i], wait->owner);
    if (lacking <= 0)
        return wait->wanted == wait->rows.count ? HAS_ROWS : copy_watched(self, wait, CHECKS_FOR_MESSAGES);
    if (now >= wait->deadline) return NEEDS_A_LOOK;
    if (!is_at(self->waiters, names.listener, Py_None)) return FOLLOWS;
    if (!alarm_set(&self->alarm, total + lacking)) return GOES_ON;
    wait->milliseconds = (int)ceil(1e3 * (fmin(wait->deadline, next_patrol) - now));
    if (copy_watched(self, wait, LISTENS) == RAISES) return RAISES;
    PyObject *me = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int failed = !me || PyObject_SetAttr(self->waiters, names.listener, me);
    Py_XDECREF(me);
    return failed ? RAISES : LISTENS;
}

/* Under the lock, after listening. */
static void step_down(HotPath *self, const Wait *wait) {
    if (wait->watched[0].revents) {
        char rings[512];
        ssize_t size = read(self->bell, rings, sizeof rings);
        (void)size; /* Another listener may have silenced it. */
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self->sleepers); i++)
        Py_XDECREF(PyObject_CallMethodNoArgs(PyList_GET_ITEM(self->sleepers, i), names.release));
    if (PyList_GET_SIZE(self->sleepers)) PyList_SetSlice(self->sleepers, 0, PY_SSIZE_T_MAX, NULL);
}

/* Return whether a worker's descriptor has its event. */
static bool listen_for(Wait *wait, int milliseconds) {
    int found;
    if (milliseconds) {
        Py_BEGIN_ALLOW_THREADS
        found = poll(wait->watched, (nfds_t)wait->watching, milliseconds);
        Py_END_ALLOW_THREADS
    } else {
        found = poll(wait->watched, (nfds_t)wait->watching, 0);
    }
    if (found < 0) wait->watched[0].revents = 0;
    return found > (wait->watched[0].revents != 0);
}

static Next wait_for_rows(HotPath *self, Wait *wait) {
    Next next = GOES_ON;
    bool has_message = false;
    while (next == GOES_ON || next == LISTENS) {
        Verdict verdict = PyErr_CheckSignals() ? ERROR : lock(self);
        if (verdict != USUAL) return verdict == ERROR ? RAISES : NEEDS_A_LOOK;
        if (next == LISTENS) step_down(self, wait);
        next = has_message ? NEEDS_A_LOOK : look(self, wait);
        unlock(self);
        if (next == LISTENS) {
            has_message = listen_for(wait, wait->milliseconds);
            if (PyObject_SetAttr(self->waiters, names.listener, Py_None)) return RAISES;
        }
    }
    if (next == CHECKS_FOR_MESSAGES) return listen_for(wait, 0) ? NEEDS_A_LOOK : HAS_ROWS;
    return next;
}

static PyObject *wait_(PyObject *object, PyObject *given) {
    HotPath *self = (HotPath *)object;
    PyObject *rows = PyObject_GetAttr(given, names.rows);
    Wait wait = {.rows = read_rows(rows)};
    if (!wait.rows.ids) {
        Py_XDECREF(rows);
        return NULL;
    }
    wait.owner = int_at(given, names.owner);
    wait.wanted = int_at(given, names.wanted);
    wait.news = int_at(given, names.news);
    wait.deadline = float_at(given, names.deadline);
    Next next = PyErr_Occurred() ? RAISES : wait_for_rows(self, &wait);
    PyMem_Free(wait.watched);
    Py_DECREF(rows);
    if (PyErr_Occurred()) return NULL;
    return next == FOLLOWS ? PyObject_CallOneArg(self->twin_wait, given) : PyBool_FromLong(next == HAS_ROWS);
}
