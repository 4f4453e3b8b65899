/* `wait`: sleep until enough rows are ready, as the listener of waiting.py. */
#include "state.h"

/* Whether a worker's descriptor has its event. The bell's says nothing that the rows do not. */
static bool has_message(const HotPath *self, int epoll, int milliseconds) {
    return has_other_event(epoll, self->bell, milliseconds);
}

static const double LONGEST_AWAKE = 2e-3;

typedef struct {
    Rows rows;
    int64_t owner, wanted, news;
    double deadline;
    PyObject *epoll; /* Held, so that it stays open. */
    int epoll_descriptor, milliseconds;
} Wait;

typedef enum { HAS_ROWS, NEEDS_A_LOOK, GOES_ON, LISTENS, IS_ODD, RAISES } Next;

/* Add each row that is not ready to its worker's entry in `quotas`, and return their number. */
static int64_t add_lacking_rows(HotPath *self, const Wait *wait, int64_t *quotas) {
    int64_t lacking = 0, worker = 0;
    for (Py_ssize_t i = 0; i < wait->rows.count; i++) {
        int64_t row = wait->rows.numbers[i];
        if (is_ready(self, row, wait->owner)) continue;
        while (row < self->starts[worker]) worker--;
        while (row >= self->starts[worker + 1]) worker++;
        quotas[worker]++, lacking++;
    }
    return lacking;
}

/* Under the lock. */
static Next look(HotPath *self, Wait *wait) {
    double now = monotonic(), next_patrol = float_at(self->supervisor, self->supervisor_next_patrol);
    if (now >= next_patrol || wait->news != int_at(self->waiters, self->waiters_news) ||
        PySet_Size(self->backlogged))
        return NEEDS_A_LOOK;
    bool wants_all = wait->wanted == wait->rows.count;
    if (wants_all && is_all_ready(self, wait->rows, wait->owner)) return HAS_ROWS;
    int64_t *quotas = wants_all ? self->quotas : NULL;
    int64_t total = alarm_total(&self->board.alarm, quotas), lacking = wait->wanted;
    if (wants_all && !(lacking = add_lacking_rows(self, wait, quotas))) return HAS_ROWS;
    if (!wants_all && find_in_backlog(self, wait->rows, wait->owner, lacking, NULL) >= 0) lacking = 0;
    for (Py_ssize_t i = 0; !wants_all && i < wait->rows.count && lacking > 0; i++) {
        i = skip_idle(self, wait->rows, i);
        lacking -= is_ready(self, wait->rows.numbers[i], wait->owner);
    }
    if (lacking > 0 && now >= wait->deadline) return NEEDS_A_LOOK;
    if (!is_at(self->waiters, self->waiters_listener, Py_None))
        return lacking > 0 ? IS_ODD : HAS_ROWS;
    Py_XSETREF(wait->epoll, get(self->waiters, self->waiters_epoll));
    if (!wait->epoll || wait->epoll == Py_None) return IS_ODD;
    wait->epoll_descriptor = (int)int_at(self->waiters, self->waiters_epoll_descriptor);
    if (lacking <= 0) return has_message(self, wait->epoll_descriptor, 0) ? NEEDS_A_LOOK : HAS_ROWS;
    if (!alarm_set(&self->board.alarm, total + lacking, quotas)) return GOES_ON;
    wait->milliseconds = (int)ceil(1e3 * (fmin(wait->deadline, next_patrol) - now));
    PyObject *me = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int failed = !me || set(self->waiters, self->waiters_listener, me);
    Py_XDECREF(me);
    return failed ? RAISES : LISTENS;
}

/* Under the lock, after listening. */
static void wake_sleepers(HotPath *self) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self->sleepers); i++)
        Py_XDECREF(PyObject_CallMethodNoArgs(PyList_GET_ITEM(self->sleepers, i), name_release));
    if (PyList_GET_SIZE(self->sleepers)) PyList_SetSlice(self->sleepers, 0, PY_SSIZE_T_MAX, NULL);
}

/* A short wait is cheaper awake than asleep, by a tenth of a call on eight small envs. But a caller
 * that never sleeps would keep the system from moving two workers on one core apart. */
static void wait_awake(HotPath *self, const Wait *wait, double until) {
    PyObject *memory = hold_memory(self);
    if (!memory) return;
    Py_BEGIN_ALLOW_THREADS
    double now = monotonic(), latest = 0.0;
    Py_ssize_t i = 0;
    while (i < wait->rows.count) {
        int64_t row = wait->rows.numbers[i];
        if (is_answered(self, row)) {
            latest = fmax(latest, self->board.answered_at[row]);
            i++;
        } else if (now < until && now >= self->backoff.until) {
            yield_core();
            now = monotonic();
        } else {
            break;
        }
    }
    if (i == wait->rows.count && now - latest > 0) note_delay(&self->backoff, now, now - latest);
    Py_END_ALLOW_THREADS
    Py_DECREF(memory);
}

static Next wait_asleep(HotPath *self, Wait *wait) {
    Next next = GOES_ON;
    bool heard = false;
    while (next == GOES_ON || next == LISTENS) {
        Verdict verdict = PyErr_CheckSignals() ? ERROR : lock(self);
        if (verdict != USUAL) return verdict == ERROR ? RAISES : NEEDS_A_LOOK;
        if (next == LISTENS) wake_sleepers(self);
        next = heard ? NEEDS_A_LOOK : look(self, wait);
        unlock(self);
        if (next == LISTENS) {
            Py_BEGIN_ALLOW_THREADS
            heard = has_message(self, wait->epoll_descriptor, wait->milliseconds);
            Py_END_ALLOW_THREADS
            if (set(self->waiters, self->waiters_listener, Py_None)) return RAISES;
        }
    }
    return next;
}

static Next wait_for_rows(HotPath *self, Wait *wait) {
    double soon = monotonic() + LONGEST_AWAKE;
    if (wait->wanted == wait->rows.count && self->workers_are_awake && self->came_soon)
        wait_awake(self, wait, fmin(soon, wait->deadline));
    Next next = PyErr_Occurred() ? RAISES : wait_asleep(self, wait);
    atomic_store_explicit(&self->came_soon, next == HAS_ROWS && monotonic() < soon,
                          memory_order_relaxed);
    Py_XDECREF(wait->epoll);
    return next;
}

static PyObject *wait_(PyObject *object, PyObject *given) {
    HotPath *self = (HotPath *)object;
    PyObject *rows = get(given, self->wait_rows);
    Wait wait = {.rows = read_rows(self, rows)};
    if (!wait.rows.ids) {
        Py_XDECREF(rows);
        return NULL;
    }
    wait.owner = int_at(given, self->wait_owner);
    wait.wanted = int_at(given, self->wait_wanted);
    wait.news = int_at(given, self->wait_news);
    wait.deadline = float_at(given, self->wait_deadline);
    Next next = wait_for_rows(self, &wait);
    Py_DECREF(rows);
    if (PyErr_Occurred()) return NULL;
    return next == IS_ODD ? PyObject_CallOneArg(self->general_wait, given)
                                : PyBool_FromLong(next == HAS_ROWS);
}
