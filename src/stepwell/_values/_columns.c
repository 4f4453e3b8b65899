/* Does what columns.py does, faster. Whatever is not a plain array is left to NumPy. */
#include "columns.h"

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "take() needs 2 arguments");
    PyObject *columns = PySequence_List(args[0]);
    for (Py_ssize_t k = 0; columns && k < PyList_GET_SIZE(columns); k++) {
        PyObject *column = PyList_GET_ITEM(columns, k);
        Positions rows = positions_of(args[1]);
        PyObject *taken =
            has_rows(column, rows) ? take_rows(column, rows) : PyObject_GetItem(column, args[1]);
        if (!taken || PyList_SetItem(columns, k, taken)) Py_CLEAR(columns);
    }
    return columns;
}

/* `array[line] = column`. Return whether that was usual, and is done. */
static bool put_line(PyArrayObject *array, PyObject *index, PyArrayObject *column) {
    int overflow; /* Which gives -1. */
    long long line = PyLong_AsLongLongAndOverflow(index, &overflow);
    if (line < 0 || line >= PyArray_DIM(array, 0) || !fits(array, 1, column, 0)) return false;
    npy_intp size = bytes_within(array, 1);
    memmove(PyArray_BYTES(array) + line * size, PyArray_BYTES(column), size);
    return true;
}

/* Likewise, `array[rows, lines] = column`. */
static bool put_cells(PyArrayObject *array, PyObject *index, PyArrayObject *column) {
    Positions rows = positions_of(PyTuple_GET_ITEM(index, 0));
    Positions lines = positions_of(PyTuple_GET_ITEM(index, 1));
    if (!rows.at || !lines.at || !fits(array, 2, column, 1) || rows.count != lines.count ||
        rows.count != PyArray_DIM(column, 0) || rows.end > PyArray_DIM(array, 0) ||
        lines.end > PyArray_DIM(array, 1))
        return false;
    npy_intp size = bytes_within(array, 2), width = PyArray_DIM(array, 1);
    for (npy_intp i = 0; i < rows.count; i++)
        memmove(PyArray_BYTES(array) + (rows.at[i] * width + lines.at[i]) * size,
                PyArray_BYTES(column) + i * size, size);
    return true;
}

static int put_column(PyObject *into, PyObject *index, PyObject *given) {
    PyArrayObject *array = plain_array(into), *column = plain_array(given);
    bool is_pair = PyTuple_CheckExact(index) && PyTuple_GET_SIZE(index) == 2;
    if (array && column &&
        (is_pair ? put_cells(array, index, column)
                 : PyLong_CheckExact(index) && put_line(array, index, column)))
        return 0;
    return PyObject_SetItem(into, index, given);
}

static PyObject *put(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "put() needs 3 arguments");
    PyObject *arrays = PySequence_Tuple(args[0]);
    PyObject *columns = arrays ? PySequence_Tuple(args[2]) : NULL;
    bool failed = !columns;
    if (!failed && (failed = PyTuple_GET_SIZE(arrays) != PyTuple_GET_SIZE(columns)))
        PyErr_SetString(PyExc_ValueError, "put() needs a column for each array");
    for (Py_ssize_t k = 0; !failed && k < PyTuple_GET_SIZE(arrays); k++)
        failed = put_column(PyTuple_GET_ITEM(arrays, k), args[1], PyTuple_GET_ITEM(columns, k));
    Py_XDECREF(arrays);
    Py_XDECREF(columns);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"take", (PyCFunction)(void (*)(void))take, METH_FASTCALL, NULL},
    {"put", (PyCFunction)(void (*)(void))put, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_columns", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__columns(void) { return make_module(&module, NULL); }
