# Fails if an object that was compiled for instruction set ISA defines a mergeable function that is not that set's
# own. The linker could give it to callers on a machine without the set.
execute_process(COMMAND ${NM} --defined-only --demangle ${OBJECTS} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "seqkern::cpu::${ISA}::select")
  message(FATAL_ERROR "${OBJECTS} does not hold the kernels of ${ISA}")
endif()
string(REGEX MATCHALL " W [^\n]*" shared "${symbols}")
# nm leaves a name mangled where lambdas are nested too deeply for it. After its first use, seqkern::cpu is S0_.
list(FILTER shared EXCLUDE REGEX "seqkern::cpu::${ISA}::|(7seqkern3cpu|S0_)[0-9]+${ISA}[0-9]|__clang_call_terminate")
if(shared)
  list(JOIN shared "\n" shared)
  message(FATAL_ERROR "Compiled for ${ISA}, but shared with other code:\n${shared}")
endif()
