/* The Python module sat.kernels._native. It checks tensors, and hands their memory to the kernels.
 *
 * It reads a tensor through its Python attributes and needs none of torch's headers, so one build works with every
 * version of torch. A function returns None for tensors that it does not take, whether for their device, type, strides
 * or shapes. The caller then has torch do the work, or raise its own error.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

#define MAX_DIMENSIONS 8

/* What `start` and `choose` were given. */
static PyObject *tensor_class, *parameter_class, *dtypes[3];
static Parallel parallel;
static const InstructionSet *chosen_set;

static PyObject *name_is_cpu, *name_dtype, *name_shape, *name_is_contiguous, *name_data_ptr, *name_new_empty;

/* A contiguous CPU tensor that is not empty. `rows` is the product of all its sizes but the last, `columns`. */
typedef struct {
    void *data;
    Type type;
    Py_ssize_t dimensions;
    size_t sizes[MAX_DIMENSIONS], rows, columns;
} Array;

/* Return whether `value` is the object `expected`, and give up the reference to `value`. It may be NULL. */
static bool is(PyObject *value, PyObject *expected) {
    Py_XDECREF(value);
    return value == expected;
}

static bool read_type(PyObject *tensor, Array *array) {
    PyObject *dtype = PyObject_GetAttr(tensor, name_dtype);
    Py_XDECREF(dtype);
    for (array->type = FLOAT32; array->type <= INT64; array->type++) {
        if (dtype == dtypes[array->type]) return true;
    }
    return false;
}

static bool read_shape(PyObject *tensor, Array *array) {
    PyObject *shape = PyObject_GetAttr(tensor, name_shape);
    if (!shape) return false;
    array->dimensions = PyTuple_Size(shape);
    array->rows = array->columns = 1;
    bool fits = array->dimensions >= 1 && array->dimensions <= MAX_DIMENSIONS;
    for (Py_ssize_t i = 0; fits && i < array->dimensions; i++) {
        const Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GetItem(shape, i));
        fits = size > 0;
        array->rows *= array->columns;
        array->sizes[i] = array->columns = (size_t)size;
    }
    Py_DECREF(shape);
    return fits;
}

static bool read_address(PyObject *tensor, Array *array) {
    PyObject *address = PyObject_CallMethodObjArgs(tensor, name_data_ptr, NULL);
    if (!address) return false;
    array->data = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return array->data != NULL && (uintptr_t)array->data % size_of(array->type) == 0;
}

/* Describe a tensor, or return false if it is no `Array`. A subclass is none: it may hold its values elsewhere. */
static bool read_array(PyObject *tensor, Array *array) {
    PyObject *class = (PyObject *)Py_TYPE(tensor);
    return (class == tensor_class || class == parameter_class) && is(PyObject_GetAttr(tensor, name_is_cpu), Py_True) &&
           read_type(tensor, array) && is(PyObject_CallMethodObjArgs(tensor, name_is_contiguous, NULL), Py_True) &&
           read_shape(tensor, array) && read_address(tensor, array);
}

/* Return None. torch raises a RuntimeError about a tensor with no strides or memory, which is one more reason to. */
static PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* Make a tensor like `x` with another number of columns, and describe it in `result`. Return NULL on failure. */
static PyObject *new_result(PyObject *tensor, const Array *x, size_t columns, Array *result) {
    PyObject *shape = PyTuple_New(x->dimensions);
    if (!shape) return NULL;
    for (Py_ssize_t i = 0; i < x->dimensions; i++) {
        PyObject *size = PyLong_FromSize_t(i == x->dimensions - 1 ? columns : x->sizes[i]);
        if (!size || PyTuple_SetItem(shape, i, size)) {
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

static bool read_factors(PyObject *x_tensor, PyObject *weight_tensor, Array *x, Array *weight) {
    return read_array(x_tensor, x) && read_array(weight_tensor, weight) && x->type != INT64 &&
           weight->type == x->type && weight->columns == x->columns;
}

/* Fill in the rest of a job whose `outputs`, `bias` and groups are set, run it, and return the result. */
static PyObject *multiply(Matmul *job, PyObject *x_tensor, const Array *x, const Array *weight, int threads) {
    Array result;
    PyObject *result_tensor = new_result(x_tensor, x, job->outputs, &result);
    if (!result_tensor) return decline();
    job->type = x->type;
    job->rows = x->rows;
    job->inputs = x->columns;
    job->x = x->data;
    job->weight = weight->data;
    job->result = result.data;
    const InstructionSet *set = chosen_set;
    PyThreadState *state = PyEval_SaveThread();
    const bool had_memory = run_matmul(job, set, parallel, threads > 1 ? (unsigned)threads : 1);
    PyEval_RestoreThread(state);
    if (had_memory) return result_tensor;
    Py_DECREF(result_tensor);
    return PyErr_NoMemory();
}

static PyObject *linear(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *weight_tensor, *bias_tensor;
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOOi", &x_tensor, &weight_tensor, &bias_tensor, &threads)) return NULL;
    Array x, weight, bias = {0};
    if (!read_factors(x_tensor, weight_tensor, &x, &weight) || weight.dimensions != 2) return decline();
    if (bias_tensor != Py_None) {
        const bool is_vector = read_array(bias_tensor, &bias) && bias.dimensions == 1;
        if (!is_vector || bias.type != x.type || bias.columns != weight.rows) return decline();
    }
    const Group all = {0, x.rows, 0};
    Matmul job = {.outputs = weight.rows, .bias = bias.data, .groups = &all, .group_count = 1};
    return multiply(&job, x_tensor, &x, &weight, threads);
}

/* Find the runs of equal numbers in `matrices`, and return how many there are, or 0 if a number is out of range. */
static size_t find_groups(const int64_t *matrices, size_t rows, size_t matrix_count, Group *groups) {
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        const int64_t matrix = matrices[row];
        if (matrix < 0 || (size_t)matrix >= matrix_count) return 0;
        if (count == 0 || groups[count - 1].matrix != (size_t)matrix) groups[count++] = (Group){row, 0, (size_t)matrix};
        groups[count - 1].rows++;
    }
    return count;
}

static PyObject *indexed_linear(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *weight_tensor, *matrices_tensor;
    Py_ssize_t count;
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOnOi", &x_tensor, &weight_tensor, &count, &matrices_tensor, &threads)) {
        return NULL;
    }
    Array x, weight, matrices;
    if (!read_factors(x_tensor, weight_tensor, &x, &weight) || !read_array(matrices_tensor, &matrices)) return decline();
    if (count < 1 || weight.rows % (size_t)count) return decline();
    if (matrices.type != INT64 || matrices.dimensions != 1 || matrices.columns != x.rows) return decline();
    Group *groups = PyMem_Malloc(x.rows * sizeof(Group));
    if (!groups) return PyErr_NoMemory();
    Matmul job = {.outputs = weight.rows / (size_t)count, .groups = groups};
    job.group_count = find_groups(matrices.data, x.rows, (size_t)count, groups);
    PyObject *result = job.group_count ? multiply(&job, x_tensor, &x, &weight, threads) : decline();
    PyMem_Free(groups);
    return result;
}

static PyObject *rms_norm(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *gain_tensor;
    float eps, offset;
    int rounds_twice;
    if (!PyArg_ParseTuple(arguments, "OOffp", &x_tensor, &gain_tensor, &eps, &offset, &rounds_twice)) return NULL;
    Array x, gain, result;
    if (!read_factors(x_tensor, gain_tensor, &x, &gain) || gain.dimensions != 1) return decline();
    PyObject *result_tensor = new_result(x_tensor, &x, x.columns, &result);
    if (!result_tensor) return decline();
    const RmsNorm job = {x.type, x.rows, x.columns, x.data, gain.data, result.data, eps, offset, rounds_twice};
    run_rms_norm(&job);
    return result_tensor;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    const size_t count = find_instruction_sets(sets);
    PyObject *names = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(sets[i]->name);
        if (!name || PyList_SetItem(names, (Py_ssize_t)i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *choose(PyObject *module, PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    for (size_t i = find_instruction_sets(sets); i-- > 0;) {
        if (strcmp(name, sets[i]->name) == 0) {
            chosen_set = sets[i];
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "This CPU has no instruction set called %s.", name);
}

static PyObject *start(PyObject *module, PyObject *arguments) {
    PyObject *tensor, *parameter, *types[3];
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OO(OOO)K", &tensor, &parameter, &types[0], &types[1], &types[2], &address)) {
        return NULL;
    }
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    find_instruction_sets(sets);
    chosen_set = sets[0];
    parallel = (Parallel)(uintptr_t)address;
    for (size_t i = 0; i < 3; i++) dtypes[i] = Py_NewRef(types[i]);
    tensor_class = Py_NewRef(tensor);
    parameter_class = Py_NewRef(parameter);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS,
     "start(Tensor, Parameter, (float32, bfloat16, int64), address of GOMP_parallel). Until then no tensor is taken."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The names of this CPU's instruction sets, the best first."},
    {"choose", choose, METH_VARARGS, "choose(name) uses that instruction set in place of the best."},
    {"linear", linear, METH_VARARGS, "linear(x, weight, bias or None, threads)"},
    {"indexed_linear", indexed_linear, METH_VARARGS, "indexed_linear(x, weight, count, each row's matrix, threads)"},
    {"rms_norm", rms_norm, METH_VARARGS, "rms_norm(x, gain, eps, offset, rounds_twice)"},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    name_is_cpu = PyUnicode_InternFromString("is_cpu");
    name_dtype = PyUnicode_InternFromString("dtype");
    name_shape = PyUnicode_InternFromString("shape");
    name_is_contiguous = PyUnicode_InternFromString("is_contiguous");
    name_data_ptr = PyUnicode_InternFromString("data_ptr");
    name_new_empty = PyUnicode_InternFromString("new_empty");
    return PyErr_Occurred() ? NULL : PyModule_Create(&definition);
}
