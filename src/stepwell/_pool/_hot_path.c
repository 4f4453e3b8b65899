/* The caller's hot path, for the usual case. hot_path.py is the general path.
 *
 * It makes the usual moves on the ledger's arrays and the board, under the pool's lock. Every other
 * call goes to the general path as it came, so each error message and each fault has one home.
 */
#include "native/post.h"
#include "native/take.h"
#include "native/wait.h"

/* All three in one call. Python between them would run with caches that a worker has emptied. */
static PyObject *exchange(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    HotPath *self = (HotPath *)object;
    int64_t news = int_at(self->waiters, self->waiters_news);
    PyObject *posted = post(object, args, count), *batch = NULL;
    if (!posted || PySet_Size(self->backlogged)) return posted;
    Rows rows = read_rows(self, posted);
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
    HotPath *self = (HotPath *)object;
    PyObject *given;
    long long owner;
    Py_ssize_t most, count = 0;
    if (!PyArg_ParseTuple(args, "OLn", &given, &owner, &most)) return NULL;
    Rows rows = read_rows(self, given);
    if (!rows.ids) return NULL;
    if (find_in_backlog(self, rows, owner, most, NULL) >= 0) count = most;
    for (Py_ssize_t i = 0; i < rows.count && count < most; i++) {
        i = skip_idle(self, rows, i);
        count += self->owners[rows.numbers[i]] == owner;
    }
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(count);
}

static PyObject *close_(PyObject *object, PyObject *Py_UNUSED(none)) {
    HotPath *self = (HotPath *)object;
    drop_blocks(self);
    return PyList_SetItem(self->mapped, 0, Py_NewRef(Py_None))
               ? NULL
               : PyObject_CallNoArgs(self->general_close);
}

static void read_supervisor(HotPath *self, Parts parts) {
    READ(self, supervisor), READ(self, acquire), READ(self, release);
    READ_A(List, self, links), READ_A(Set, self, backlogged), READ_DATA(self, starts);
    READ(self, waiters), READ_A(List, self, sleepers), READ_INT(self, bell);
    READ_A(List, self, notices), READ_DATA(self, seconds_waited), READ_DATA(self, quotas);
}

static void read_ledger(HotPath *self, Parts parts) {
    READ(self, numbers), READ_A(Dict, self, lost), READ_A(Dict, self, errors);
    READ_A(Dict, self, strikes), READ_A(Set, self, cut), READ_A(Dict, self, options);
    READ_A(Dict, self, next_seeds);
    READ_DATA(self, states), READ_DATA(self, ops), READ_DATA(self, tickets);
    READ_DATA(self, owners), READ_DATA(self, seeds);
    READ_COLUMN(self, returns), READ_DATA(self, lengths);
    READ_COLUMN(self, final_returns), READ_DATA(self, final_lengths);
    READ_DATA(self, steps), READ_DATA(self, episodes);
    READ_INT(self, shortest_backlog), READ_INT(self, calls_per_backlog);
    self->last_good = columns_part(parts, "last_good");
}

static void read_journal(Journal *journal, Parts parts) {
    READ_COLUMN(journal, pages), READ_DATA(journal, counts), READ(journal, crc32);
    READ_A(Set, journal, unseeded), READ_A(Dict, journal, aside);
}

static void read_checks(HotPath *self, Parts parts) {
    PyObject *converters = typed_part(parts, "as_arrays", &PyList_Type);
    PyObject *all_bounds = typed_part(parts, "bounds", &PyList_Type);
    Py_ssize_t count = all_bounds ? PyList_Size(all_bounds) : 0;
    if (!(self->checks = PyMem_Calloc((size_t)count + 1, sizeof(ActionCheck)))) PyErr_NoMemory();
    for (Py_ssize_t leaf = 0; leaf < count && !PyErr_Occurred(); leaf++) {
        PyObject *bounds = PyList_GET_ITEM(all_bounds, leaf);
        self->checks[leaf].as_array = PyList_GetItem(converters, leaf);
        if (bounds != Py_None) {
            self->checks[leaf].bounds = DATA(int64_t, bounds);
            self->checks[leaf].pairs = PyArray_DIM((PyArrayObject *)bounds, 0);
        }
    }
}

static void read_parts(HotPath *self, Parts parts) {
    READ(self, general_post), READ(self, general_wait), READ(self, general_take);
    READ(self, general_close), READ(self, layout), READ(self, Rows), READ(self, Batch);
    READ(self, Finals), READ(self, Infos), READ(self, Blobs);
#define READ_ATTRIBUTE(name) READ_A(MemberDescr, self, name);
    ATTRIBUTES(READ_ATTRIBUTE)
    read_supervisor(self, parts);
    read_ledger(self, parts);
    read_checks(self, parts);
    if (int_part(parts, "has_journal") == true) read_journal(&self->journal, parts);
    if (PyErr_Occurred() || !(self->mapped = keep(parts, list_of_none(1)))) return;
    if (!(parts.kept = PyList_New(0))) return;
    PyList_SetItem(self->mapped, 0, parts.kept);
    read_board(&self->board, parts);
}

static PyObject *hot_path_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *record;
    if (!PyArg_ParseTuple(args, "O", &record)) return NULL;
    HotPath *self = (HotPath *)type->tp_alloc(type, 0);
    if (self && (self->kept = PyList_New(0))) read_parts(self, (Parts){record, self->kept});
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
    drop_blocks(self);
    PyMem_Free(self->checks);
    PyMem_Free(self->last_good.at);
    free_board(&self->board);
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
    name_append = PyUnicode_InternFromString("append");
    name_release = PyUnicode_InternFromString("release");
    return name_append && name_release ? make_module(&module, &type) : NULL;
}
