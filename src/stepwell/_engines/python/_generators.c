/* Exchanges the states of the global generators: the same as `call_with` in generators.py. */
#include <Python.h>
#include <string.h>

enum { IN_PLACE, MEMORIES, PYTHON, NUMPY, SET_BIT_GENERATOR }; /* The fields of `Live`. */
enum { SPARE_NORMAL, BIT_GENERATOR, CONTENTS };                /* The items of a `State`. */

static PyObject *name_gauss_next, *name_bit_generator;

/* Keep an attribute in `old`. Return whether `state` has another value for it, or -1. */
static int keep(PyObject *holder, PyObject *name, PyObject *old, PyObject *state, int item) {
    PyObject *value = PyObject_GetAttr(holder, name);
    if (!value || PyList_SetItem(old, item, value)) return -1;
    return value != PyList_GET_ITEM(state, item);
}

/* A generator's position, its first words and its spare numbers all lie at its two ends. */
static int differ(const char *kept, const char *memory, Py_ssize_t size) {
    enum { END = 32 };
    return size < END || memcmp(kept, memory, END) ||
           memcmp(kept + size - END, memory + size - END, END);
}

static int exchange(PyObject *live, PyObject *old, PyObject *state) {
    PyObject *python = PyTuple_GET_ITEM(live, PYTHON), *memories = PyTuple_GET_ITEM(live, MEMORIES);
    int spare_differs = keep(python, name_gauss_next, old, state, SPARE_NORMAL);
    if (spare_differs < 0) return -1;
    int bits_differ =
        keep(PyTuple_GET_ITEM(live, NUMPY), name_bit_generator, old, state, BIT_GENERATOR);
    if (bits_differ < 0) return -1;

    Py_ssize_t count = Py_MIN(PyList_GET_SIZE(old), PyList_GET_SIZE(state)) - CONTENTS;
    count = Py_MIN(count, PyList_GET_SIZE(memories));
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_buffer *memory = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(memories, i));
        char *kept = PyByteArray_AS_STRING(PyList_GET_ITEM(old, CONTENTS + i));
        if (differ(kept, memory->buf, memory->len)) memcpy(kept, memory->buf, memory->len);
    }
    if (spare_differs &&
        PyObject_SetAttr(python, name_gauss_next, PyList_GET_ITEM(state, SPARE_NORMAL)))
        return -1;
    if (bits_differ) { /* This drops NumPy's spare normal number, so it comes between the copies. */
        PyObject *none = PyObject_CallOneArg(PyTuple_GET_ITEM(live, SET_BIT_GENERATOR),
                                             PyList_GET_ITEM(state, BIT_GENERATOR));
        if (!none) return -1;
        Py_DECREF(none);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_buffer *memory = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(memories, i));
        memcpy(memory->buf, PyByteArray_AS_STRING(PyList_GET_ITEM(state, CONTENTS + i)),
               memory->len);
    }
    return PyList_SetItem(PyTuple_GET_ITEM(live, IN_PLACE), 0, Py_NewRef(state));
}

/* call_with(live, state, function, *args, **kwargs) */
static PyObject *call_with(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords) {
    PyObject *old = PyList_GET_ITEM(PyTuple_GET_ITEM(args[0], IN_PLACE), 0);
    if (old != args[1] && exchange(args[0], old, args[1])) return NULL;
    return PyObject_Vectorcall(args[2], args + 3, count - 3, keywords);
}

static PyMethodDef methods[] = {
    {"call_with", (PyCFunction)(void (*)(void))call_with, METH_FASTCALL | METH_KEYWORDS, NULL},
    {0},
};

static PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_generators", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__generators(void) {
    name_gauss_next = PyUnicode_InternFromString("gauss_next");
    name_bit_generator = PyUnicode_InternFromString("_bit_generator");
    return name_gauss_next && name_bit_generator ? PyModule_Create(&module) : NULL;
}
