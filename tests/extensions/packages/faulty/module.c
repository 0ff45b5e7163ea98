// A top-level extension module. It finds our library and a neighbour's by $ORIGIN.
#include <Python.h>

int built_for(void);
int neighbour(void);

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "faulty_cuda"};

PyMODINIT_FUNC PyInit_faulty_cuda(void) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "built_for", built_for());
  PyModule_AddIntConstant(module, "neighbour", neighbour());
  return module;
}
