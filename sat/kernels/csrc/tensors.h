/* Reads tensors for module.c, and makes new ones.
 *
 * It goes through their Python attributes and needs none of torch's headers, so one build works with every torch.
 */

#include "arrays.h"
#include "heads.h"

/* What the module's `start` was given. */
static PyObject *tensor_class, *parameter_class, *dtypes[TYPES];

static PyObject *name_is_cpu, *name_dtype, *name_shape, *name_stride, *name_is_contiguous, *name_data_ptr;
static PyObject *name_new_empty;

static bool make_names(void) {
    return (name_is_cpu = PyUnicode_InternFromString("is_cpu")) && (name_dtype = PyUnicode_InternFromString("dtype")) &&
           (name_shape = PyUnicode_InternFromString("shape")) && (name_stride = PyUnicode_InternFromString("stride")) &&
           (name_is_contiguous = PyUnicode_InternFromString("is_contiguous")) &&
           (name_data_ptr = PyUnicode_InternFromString("data_ptr")) &&
           (name_new_empty = PyUnicode_InternFromString("new_empty"));
}

/* Return whether `value` is the object `expected`, and give up the reference to `value`. It may be NULL. */
static bool is(PyObject *value, PyObject *expected) {
    Py_XDECREF(value);
    return value == expected;
}

static bool read_type(PyObject *tensor, Array *array) {
    PyObject *dtype = PyObject_GetAttr(tensor, name_dtype);
    Py_XDECREF(dtype);
    for (array->type = FLOAT32; array->type < TYPES; array->type++) {
        if (dtype == dtypes[array->type]) return true;
    }
    return false;
}

static bool read_shape(PyObject *tensor, Array *array) {
    PyObject *shape = PyObject_GetAttr(tensor, name_shape);
    if (!shape) return false;
    int64_t sizes[MAX_DIMENSIONS];
    const Py_ssize_t dimensions = PyTuple_Size(shape);
    for (Py_ssize_t i = 0; i < dimensions && i < MAX_DIMENSIONS; i++) {
        sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
    }
    Py_DECREF(shape);
    return set_shape(array, sizes, dimensions);
}

static bool read_address(PyObject *tensor, Array *array) {
    PyObject *address = PyObject_CallMethodObjArgs(tensor, name_data_ptr, NULL);
    if (!address) return false;
    array->data = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return is_aligned(array);
}

/* Describe a CPU tensor, whatever its strides. A subclass is refused: it may hold its values elsewhere. */
static bool read_strided(PyObject *tensor, Array *array) {
    PyObject *class = (PyObject *)Py_TYPE(tensor);
    return (class == tensor_class || class == parameter_class) && is(PyObject_GetAttr(tensor, name_is_cpu), Py_True) &&
           read_type(tensor, array) && read_shape(tensor, array) && read_address(tensor, array);
}

/* Describe a tensor, or return false if it is no `Array`. */
static bool read_array(PyObject *tensor, Array *array) {
    return read_strided(tensor, array) && is(PyObject_CallMethodObjArgs(tensor, name_is_contiguous, NULL), Py_True);
}

/* Return None. torch raises a RuntimeError about a tensor with no strides or memory, which is one more reason to. */
static PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* Make a tensor like `x` with another number of columns, and describe it in `result`. Return NULL on failure. */
static PyObject *new_result(PyObject *tensor, const Array *x, size_t columns, Array *result) {
    PyObject *shape = PyTuple_New((Py_ssize_t)x->dimensions);
    if (!shape) return NULL;
    for (size_t i = 0; i < x->dimensions; i++) {
        PyObject *size = PyLong_FromSize_t(i == x->dimensions - 1 ? columns : x->sizes[i]);
        if (!size || PyTuple_SetItem(shape, (Py_ssize_t)i, size)) {
            Py_DECREF(shape);
            return NULL;
        }
    }
    PyObject *made = PyObject_CallMethodObjArgs(tensor, name_new_empty, shape, NULL);
    Py_DECREF(shape);
    if (made && read_array(made, result) && result->type == x->type && result->rows == x->rows &&
        result->columns == columns) {
        return made;
    }
    Py_XDECREF(made);
    return NULL;
}

/* Describe a tensor that must hold `count` values of `type`, in rows of `columns`. Return its data, or NULL. */
static const void *read_values(PyObject *tensor, Type type, size_t count, size_t columns) {
    Array array;
    return read_array(tensor, &array) ? values_of(&array, type, count, columns) : NULL;
}

/* Describe a tensor of `type` with four dimensions, or return false if it is no `Heads`. */
static bool read_heads(PyObject *tensor, Type type, Heads *heads) {
    Array array;
    if (!read_strided(tensor, &array) || array.type != type || array.dimensions != 4) return false;
    PyObject *strides = PyObject_CallMethodObjArgs(tensor, name_stride, NULL);
    if (!strides) return false;
    *heads = (Heads){array.data, array.sizes[0], array.sizes[1], array.sizes[2], array.sizes[3]};
    for (Py_ssize_t i = 0; i < 3; i++) heads->strides[i] = PyLong_AsSize_t(PyTuple_GetItem(strides, i));
    const bool has_contiguous_vectors = PyLong_AsSize_t(PyTuple_GetItem(strides, 3)) == 1 || heads->size == 1;
    Py_DECREF(strides);
    return has_contiguous_vectors;
}

/* Make a tensor like `like` with vectors of another `size`, and describe it in `result`. Return NULL on failure. */
static PyObject *new_heads(PyObject *tensor, Type type, const Heads *like, size_t size, Heads *result) {
    const size_t rows = like->batch * like->heads * like->length;
    const Array shape = {NULL, type, 4, {like->batch, like->heads, like->length, size}, rows, size};
    Array array = {0};
    PyObject *made = new_result(tensor, &shape, size, &array);
    *result = (Heads){array.data, like->batch, like->heads, like->length, size,
                      {like->heads * like->length * size, like->length * size, size}};
    return made;
}
