# Fails if code in OBJECT, which is compiled for one instruction set, could run on a processor without it.
# The linker may pick a weak or global function for other callers, and a static initialiser runs at load.
execute_process(COMMAND ${NM} --defined-only ${OBJECT} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "3tlu4sets")
  message(FATAL_ERROR "${OBJECT} has no table of kernels")
endif()
string(REGEX MATCHALL " [TWi] [^\n]*|_GLOBAL__sub_I_[^\n]*" shared "${symbols}")
if(shared)
  list(JOIN shared "\n" shared)
  message(FATAL_ERROR "${OBJECT} shares code with the rest of the module:\n${shared}")
endif()
