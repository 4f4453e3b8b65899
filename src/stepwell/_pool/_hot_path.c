/* The caller's hot path: the native twin of hot_path.py.
 *
 * It makes the usual moves on the ledger's arrays and the board, under the pool's lock. Every other
 * call goes to the Python twin as it came, so each error message and each fault has one home.
 */
#include "native/post.h"
#include "native/take.h"
#include "native/wait.h"

/* All three in one call. Python between them would run with caches that a worker has emptied. */
static PyObject *exchange(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    HotPath *self = (HotPath *)object;
    int64_t news = int_at(self->waiters, names.news);
    PyObject *posted = post(object, args, count), *batch = NULL;
    if (!posted || PySet_Size(self->backlogged)) return posted;
    Rows rows = read_rows(posted);
    int64_t owner = PyLong_AsLongLong(args[7]);
    Wait wait = {rows, owner, rows.count, news, .deadline = INFINITY};
    double started = monotonic();
    Next next = rows.count ? wait_for_rows(self, &wait) : NEEDS_A_LOOK;
    *self->seconds_waited += monotonic() - started;
    if (next == HAS_ROWS && !PyErr_Occurred() && !PyList_Size(self->notices)) {
        Taking taking = {.owner = owner, .news = news, .minds_replacements = true};
        batch = take_rows(self, &taking, rows, rows.count);
    }
    if (batch || PyErr_Occurred()) Py_SETREF(posted, batch);
    return posted;
}

static PyObject *in_flight(PyObject *object, PyObject *args) {
    PyObject *given;
    long long owner;
    if (!PyArg_ParseTuple(args, "OL", &given, &owner)) return NULL;
    Rows rows = read_rows(given);
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < rows.count; i++)
        count += ((HotPath *)object)->owners[rows.numbers[i]] == owner;
    return rows.ids ? PyLong_FromSsize_t(count) : NULL;
}

static PyObject *close_(PyObject *object, PyObject *Py_UNUSED(none)) {
    HotPath *self = (HotPath *)object;
    return PyList_SetItem(self->mapped, 0, Py_NewRef(Py_None))
               ? NULL
               : PyObject_CallNoArgs(self->twin_close);
}

static void find_supervisor(HotPath *self, PyObject *twin) {
    PyObject *kept = self->kept, *supervisor = self->supervisor = find(kept, twin, "supervisor");
    self->acquire = find(kept, supervisor, "critical.lock.acquire");
    self->release = find(kept, supervisor, "critical.lock.release");
    self->links = find(kept, supervisor, "links");
    self->backlogged = find(kept, supervisor, "backlogged");
    self->starts = find_data(kept, supervisor, "blocks.edges");
    self->waiters = find(kept, supervisor, "waiters");
    self->notices = find(kept, twin, "dispatch.notices");
    self->seconds_waited = find_data(kept, twin, "seconds_waited");
    self->sleepers = find(kept, self->waiters, "sleepers");
    self->bell = (int)find_number(kept, self->waiters, "bell.read_descriptor");
}

static void find_ledger(HotPath *self, PyObject *twin) {
    PyObject *kept = self->kept, *ledger = find(kept, twin, "ledger");
    self->numbers = find(kept, ledger, "numbers");
    self->lost = find(kept, ledger, "lost");
    self->errors = find(kept, ledger, "errors");
    self->strikes = find(kept, ledger, "strikes");
    self->cut = find(kept, ledger, "cut");
    self->options = find(kept, ledger, "options");
    self->states = find_data(kept, ledger, "states");
    self->ops = find_data(kept, ledger, "ops");
    self->tickets = find_data(kept, ledger, "tickets");
    self->owners = find_data(kept, ledger, "owners");
    self->seeds = find_data(kept, ledger, "seeds");
    self->returns = column_of(find(kept, ledger, "returns"));
    self->lengths = find_data(kept, ledger, "lengths");
    self->final_returns = column_of(find(kept, ledger, "final_returns"));
    self->final_lengths = find_data(kept, ledger, "final_lengths");
    self->steps = find_data(kept, ledger, "steps");
    self->episodes = find_data(kept, ledger, "episodes");
    if (find(kept, twin, "last_good") != Py_None)
        self->last_good = find_columns(kept, twin, "last_good.arrays");
}

static void find_journal(HotPath *self, PyObject *twin) {
    PyObject *kept = self->kept, *journal = find(kept, twin, "dispatch.journal");
    if (!journal || journal == Py_None) return;
    self->journal.pages = column_of(find(kept, journal, "pages"));
    self->journal.counts = find_data(kept, journal, "counts");
    self->journal.unseeded = find(kept, journal, "unseeded");
    self->journal.aside = find(kept, twin, "dispatch.aside");
    PyObject *zlib = PyErr_Occurred() ? NULL : PyImport_ImportModule("zlib");
    self->journal.crc32 = find(kept, zlib, "crc32");
    Py_XDECREF(zlib);
}

static void find_spaces(HotPath *self, PyObject *twin) {
    PyObject *kept = self->kept, *checks = find(kept, twin, "checker.checks");
    self->layout = find(kept, twin, "layout");
    self->has_pickled_obs = find(kept, twin, "layout.has_pickled") == Py_True;
    self->action_tree = find(kept, twin, "action_layout.tree");
    self->has_pickled_actions = find(kept, twin, "action_layout.has_pickled") == Py_True;
    Py_ssize_t count = checks ? PyList_Size(checks) : 0;
    if (!(self->checks = PyMem_Calloc((size_t)count + 1, sizeof(ActionCheck)))) PyErr_NoMemory();
    for (Py_ssize_t leaf = 0; leaf < count && !PyErr_Occurred(); leaf++) {
        PyObject *check = PyList_GET_ITEM(checks, leaf), *bounds = find(kept, check, "bounds");
        self->checks[leaf].as_array = find(kept, check, "as_array");
        if (bounds && bounds != Py_None) {
            self->checks[leaf].bounds = DATA(int64_t, bounds);
            self->checks[leaf].pairs = PyArray_DIM((PyArrayObject *)bounds, 0);
        }
    }
}

static void find_board(HotPath *self, PyObject *twin, PyObject *mapped) {
    PyObject *board = find(mapped, twin, "board");
    self->alarm = find_alarm(mapped, twin, "alarm");
    self->actions = find_columns(mapped, board, "actions");
    self->now = find_frame(mapped, board, "now");
    self->final = find_frame(mapped, board, "final");
    self->rewards = column_of(find(mapped, board, "rewards"));
    self->terminated = find_data(mapped, board, "terminated");
    self->truncated = find_data(mapped, board, "truncated");
    self->answered_at = find_data(mapped, board, "answered_at");
    self->answered = find_data(mapped, board, "answered");
}

static PyObject *hot_path_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    HotPath *self = (HotPath *)type->tp_alloc(type, 0);
    PyObject *twin;
    if (self &&
        PyArg_ParseTuple(args, "OOOOOO", &twin, &self->Rows, &self->Batch, &self->Finals,
                         &self->Infos, &self->Blobs) &&
        (self->kept = Py_BuildValue("[O[[]]]", args))) {
        self->twin_post = find(self->kept, twin, "post");
        self->twin_wait = find(self->kept, twin, "wait");
        self->twin_take = find(self->kept, twin, "take");
        self->twin_close = find(self->kept, twin, "close");
        self->mapped = PyList_GET_ITEM(self->kept, 1);
        find_supervisor(self, twin);
        find_ledger(self, twin);
        find_journal(self, twin);
        find_spaces(self, twin);
        find_board(self, twin, PyList_GET_ITEM(self->mapped, 0));
    }
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static int hot_path_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((HotPath *)self)->kept);
    return 0;
}

static void hot_path_dealloc(PyObject *object) {
    HotPath *self = (HotPath *)object;
    PyObject_GC_UnTrack(self);
    void *owned[] = {self->checks, self->last_good.at, self->actions.at, self->now.leaves.at,
                     self->final.leaves.at};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(owned); i++) PyMem_Free(owned[i]);
    Py_XDECREF(self->kept);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"post", (PyCFunction)(void (*)(void))post, METH_FASTCALL, NULL},
    {"wait", wait_, METH_O, NULL},
    {"take", (PyCFunction)(void (*)(void))take, METH_FASTCALL, NULL},
    {"exchange", (PyCFunction)(void (*)(void))exchange, METH_FASTCALL, NULL},
    {"in_flight", in_flight, METH_VARARGS, NULL},
    {"close", close_, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "stepwell._pool._hot_path.HotPath",
    .tp_basicsize = sizeof(HotPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = hot_path_new,
    .tp_traverse = hot_path_traverse,
    .tp_dealloc = hot_path_dealloc,
    .tp_methods = methods,
};

static PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_hot_path", .m_size = -1};

PyMODINIT_FUNC PyInit__hot_path(void) {
#define INTERN(name) \
    if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    return make_module(&module, &type);
}
