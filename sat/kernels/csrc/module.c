/* The Python module sat.kernels._native. It checks tensors, and hands their memory to the kernels.
 *
 * It reads a tensor through its Python attributes and needs none of torch's headers, so one build works with every
 * version of torch. A function returns None for tensors that it does not take, whether for their device, type, strides
 * or shapes. The caller then has torch do the work, or raise its own error.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "arrays.h"

/* What `start` and `choose` were given. */
static PyObject *tensor_class, *parameter_class, *dtypes[TYPES];
Parallel parallel;
const InstructionSet *chosen_set;

static PyObject *name_is_cpu, *name_dtype, *name_shape, *name_is_contiguous, *name_data_ptr, *name_new_empty;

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

/* Do `set_factors` for tensors. Those of the scales and offsets may be None. */
static bool read_factors(Matmul *job, Array *x, PyObject *x_tensor, PyObject *weight_tensor, PyObject *scales_tensor,
                         PyObject *offsets_tensor) {
    Array weight, scales, offsets;
    const bool has_scales = scales_tensor != Py_None, has_offsets = offsets_tensor != Py_None;
    return read_array(x_tensor, x) && read_array(weight_tensor, &weight) &&
           (!has_scales || read_array(scales_tensor, &scales)) &&
           (!has_offsets || read_array(offsets_tensor, &offsets)) &&
           set_factors(job, x, &weight, has_scales ? &scales : NULL, has_offsets ? &offsets : NULL);
}

/* Run a job that lacks only its result, and return that. */
static PyObject *multiply(Matmul *job, PyObject *x_tensor, const Array *x, int threads) {
    Array result;
    PyObject *result_tensor = new_result(x_tensor, x, job->outputs, &result);
    if (!result_tensor) return decline();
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
    PyObject *x_tensor, *weight, *scales, *offsets, *bias;
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOOOOi", &x_tensor, &weight, &scales, &offsets, &bias, &threads)) return NULL;
    Array x;
    Group all = {0};
    Matmul job = {.matrices = 1, .groups = &all, .group_count = 1};
    if (!read_factors(&job, &x, x_tensor, weight, scales, offsets)) return decline();
    if (bias != Py_None && !(job.bias = read_values(bias, x.type, job.outputs, job.outputs))) return decline();
    all.rows = x.rows;
    return multiply(&job, x_tensor, &x, threads);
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
    PyObject *x_tensor, *weight, *scales, *offsets, *indices;
    Py_ssize_t count;
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOOOnOi", &x_tensor, &weight, &scales, &offsets, &count, &indices, &threads)) {
        return NULL;
    }
    Array x;
    Matmul job = {.matrices = (size_t)count};
    if (count < 1 || !read_factors(&job, &x, x_tensor, weight, scales, offsets)) return decline();
    const int64_t *matrices = read_values(indices, INT64, x.rows, x.rows);
    if (!matrices) return decline();
    Group *groups = PyMem_Malloc(x.rows * sizeof(Group));
    if (!groups) return PyErr_NoMemory();
    job.groups = groups;
    job.group_count = find_groups(matrices, x.rows, job.matrices, groups);
    PyObject *result = job.group_count ? multiply(&job, x_tensor, &x, threads) : decline();
    PyMem_Free(groups);
    return result;
}

static PyObject *rms_norm(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *gain_tensor;
    float eps, offset;
    int rounds_twice;
    if (!PyArg_ParseTuple(arguments, "OOffp", &x_tensor, &gain_tensor, &eps, &offset, &rounds_twice)) return NULL;
    Array x, result;
    if (!read_array(x_tensor, &x) || !is_float(x.type)) return decline();
    const void *gain = read_values(gain_tensor, x.type, x.columns, x.columns);
    PyObject *result_tensor = gain ? new_result(x_tensor, &x, x.columns, &result) : NULL;
    if (!result_tensor) return decline();
    const RmsNorm job = {x.type, x.rows, x.columns, x.data, gain, result.data, eps, offset, rounds_twice};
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
    PyObject *tensor, *parameter, *types;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OOOK", &tensor, &parameter, &types, &address)) return NULL;
    for (Py_ssize_t i = 0; i < TYPES; i++) {
        if (!(dtypes[i] = PySequence_GetItem(types, i))) return NULL;
    }
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    find_instruction_sets(sets);
    chosen_set = sets[0];
    parallel = (Parallel)(uintptr_t)address;
    tensor_class = Py_NewRef(tensor);
    parameter_class = Py_NewRef(parameter);
    Py_RETURN_NONE;
}

static PyObject *register_with_torch(PyObject *module, PyObject *arguments) {
    unsigned long long library, float_rows, quantized_rows;
    if (!PyArg_ParseTuple(arguments, "KKK", &library, &float_rows, &quantized_rows)) return NULL;
    return PyBool_FromLong(register_operators((void *)(uintptr_t)library, float_rows, quantized_rows));
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS,
     "start(Tensor, Parameter, the dtype of each Type, address of GOMP_parallel). Until then no tensor is taken."},
    {"register_operators", register_with_torch, METH_VARARGS,
     "register_operators(dlopen's handle of torch, most rows for floats, most rows for codes). False if it cannot."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The names of this CPU's instruction sets, the best first."},
    {"choose", choose, METH_VARARGS, "choose(name) uses that instruction set in place of the best."},
    {"linear", linear, METH_VARARGS, "linear(x, weight, scales, offsets, bias, threads)"},
    {"indexed_linear", indexed_linear, METH_VARARGS,
     "indexed_linear(x, weight, scales, offsets, count, each row's matrix, threads)"},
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
