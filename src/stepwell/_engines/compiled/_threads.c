/* The type `Threads` of threads.py, which starts and ends the threads of threads.h. */
#include "threads.h"

static bool is_needed(Share *own) { return own->unclaimed > 0 || own->threads->closing; }

static void help(void *argument) {
    Share *own = argument;
    Threads *self = own->threads;
    while (wait_until(is_needed, own), !self->closing)
        if (work(self, own - self->shares)) wake(self->shares);
}

static PyObject *Threads_run(Threads *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "run takes 4 arguments, not %zd", count);
    Job job = (Job)(intptr_t)PyLong_AsVoidPtr(arguments[0]);
    void *context = PyLong_AsVoidPtr(arguments[1]);
    int64_t rows = PyLong_AsLongLong(arguments[2]), chunk = PyLong_AsLongLong(arguments[3]);
    if (PyErr_Occurred()) return NULL;
    if (chunk < 1) return PyErr_Format(PyExc_ValueError, "a chunk needs at least one row");
    Py_BEGIN_ALLOW_THREADS
    share_out(self, job, context, rows, chunk);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *Threads_close(Threads *self, PyObject *Py_UNUSED(ignored)) {
    if (self->started && self->owner == current_process()) { /* A forked child has no helpers. */
        self->closing = true;
        for (int index = 1; index <= self->started; index++) wake(&self->shares[index]);
        for (; self->started; self->started--) thread_join(&self->shares[self->started].thread);
    }
    Py_RETURN_NONE;
}

static PyObject *Threads_wake_ups(Threads *self, PyObject *Py_UNUSED(ignored)) {
    int64_t total = 0;
    for (Share *share = self->shares + 1; share < self->shares + self->count; share++) {
        monitor_lock(&share->monitor);
        total += share->wake_ups;
        monitor_unlock(&share->monitor);
    }
    return PyLong_FromLongLong(total);
}

static void start_helpers(Threads *self) {
    self->shares = (Share *)((char *)self->memory + (0 - (uintptr_t)self->memory) % CACHE_LINE);
    for (Share *share = self->shares; share < self->shares + self->count; share++) {
        share->threads = self, share->thread = (Thread){.function = help, .argument = share};
        monitor_init(&share->monitor);
    }
    for (; self->started + 1 < self->count; self->started++) {
        int error = thread_start(&self->shares[self->started + 1].thread);
        if (error) {
            raise_system_error(error);
            return;
        }
    }
}

static PyObject *Threads_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int count;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "i", (char *[]){"count", NULL}, &count))
        return NULL;
    if (count < 1) return PyErr_Format(PyExc_ValueError, "the caller is one of the threads");
    Threads *self = (Threads *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->count = count, self->owner = current_process();
    if ((self->memory = PyMem_Calloc((size_t)count + 1, sizeof(Share))))
        start_helpers(self);
    else
        PyErr_NoMemory();
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static void Threads_dealloc(Threads *self) {
    Py_DECREF(Threads_close(self, NULL));
    PyMem_Free(self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))Threads_run, METH_FASTCALL, NULL},
    {"wake_ups", (PyCFunction)Threads_wake_ups, METH_NOARGS, NULL},
    {"close", (PyCFunction)Threads_close, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject ThreadsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stepwell._engines.compiled._threads.Threads",
    .tp_basicsize = sizeof(Threads),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Threads_new,
    .tp_dealloc = (destructor)Threads_dealloc,
    .tp_methods = methods,
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_threads", .m_size = -1};

PyMODINIT_FUNC PyInit__threads(void) { return make_module(&definition, &ThreadsType); }
